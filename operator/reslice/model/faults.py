"""Hardware faults, as the agent records them on disk and on its Node."""

from typing import Annotated

from pydantic import Field, TypeAdapter

from reslice.model.hardware import MAX_GPUS
from reslice.model.profiles import PROFILE_PATTERN
from reslice.model.records import Record

MAX_MARK = 64


class Fault(Record):
    gpu: int = Field(ge=0, lt=MAX_GPUS)
    uuid: str = Field(max_length=96)
    """The GPU's. Its index can change."""
    instance: Annotated[str, Field(pattern=f"^{PROFILE_PATTERN}@[0-9]{{1,2}}$")] | None = None
    """None if the whole GPU is affected."""
    xid: int = Field(ge=0, lt=2**64)
    boot: Annotated[str, Field(max_length=MAX_MARK)] | None = None
    """The Node's boot ID. None until the Node has been read."""
    last_clear: str = Field(default="", max_length=MAX_MARK)
    """What the GPU's `spec-clear-faults` annotation said then. Another value clears the fault."""

    def __str__(self) -> str:
        return f"XID {self.xid} in {self.instance}" if self.instance else f"XID {self.xid}"


FAULTS = TypeAdapter(tuple[Fault, ...])
