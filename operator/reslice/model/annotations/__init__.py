"""The Node annotations through which planner and agent talk.

Anyone may have edited them, so decoding never raises: it reports what it could not read.
"""

from reslice.model.annotations.devices import (
    MAX_FAILURES,
    DeviceReport,
    DeviceStatus,
    Step,
    StepFailure,
)
from reslice.model.annotations.instances import (
    decode_labelled,
    decode_layout,
    encode_labelled,
    encode_layout,
)
from reslice.model.annotations.keys import PREFIX
from reslice.model.annotations.spec import Management, Spec, decode_spec, encode_spec, spec_patch
from reslice.model.annotations.status import (
    Counted,
    State,
    Status,
    decode_status,
    encode_status,
    is_tampered,
    status_patch,
)

__all__ = [
    "MAX_FAILURES",
    "PREFIX",
    "Counted",
    "DeviceReport",
    "DeviceStatus",
    "Management",
    "Spec",
    "State",
    "Status",
    "Step",
    "StepFailure",
    "decode_labelled",
    "decode_layout",
    "decode_spec",
    "decode_status",
    "encode_labelled",
    "encode_layout",
    "encode_spec",
    "encode_status",
    "is_tampered",
    "spec_patch",
    "status_patch",
]
