"""The variables that tell a container how much of its shared devices is its own."""

from collections.abc import Sequence
from uuid import uuid4

from reslice.model.requests import Need

ALLOWANCE_VARIABLE = "RESLICE_GPU_MEMORY_MIB"


def limit_variables(needs: Sequence[Need | None]) -> dict[str, str]:
    """For HAMi-core and CUDA MPS. `needs` has an entry for each device, None if it is unshared."""
    if not any(needs):
        return {}
    # HAMi-core keeps the limits of whoever made this file, and containers can share their /tmp.
    variables = {"CUDA_DEVICE_MEMORY_SHARED_CACHE": f"/tmp/reslice-{uuid4()}.cache"}
    memory = {index: need.mib for index, need in enumerate(needs) if need and need.mib}
    for index, mib in memory.items():
        variables[f"CUDA_DEVICE_MEMORY_LIMIT_{index}"] = f"{mib}m"
    if memory:
        pinned = ",".join(f"{index}={mib}M" for index, mib in memory.items())
        variables["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] = pinned
    # One figure serves all devices, and must exceed the reservation on none.
    if cores := min((need.cores for need in needs if need), default=0):
        variables["CUDA_DEVICE_SM_LIMIT"] = str(cores)
        variables["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(cores)
    return variables
