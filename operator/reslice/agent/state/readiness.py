"""Devices that a container could get, but in which its CUDA programs could not start."""

from collections.abc import Collection

from reslice.agent.hardware.devices import ComputeMode, Device, Reading
from reslice.agent.state.node import NodeState
from reslice.agent.state.offers import Offers
from reslice.model.layouts import Slice


def unready(
    state: NodeState,
    offers: Offers,
    offered_before: Collection[tuple[str, str]] = (),
    *,
    has_mounts: bool = False,
) -> dict[Slice, str]:
    """Why each such device must be off offer now.

    `offered_before` is what an earlier agent has offered since the node booted. `has_mounts` says
    that containers get paths of the host, as they must for an MPS daemon's pipes.
    """
    known = {key for key, offer in offers.items() if offer.healthy}.union(offered_before)
    causes = {}
    for reading in state.readings.values():
        for device in reading.devices:
            if device.address is None:
                continue
            shape = state.shapes[device.place]
            cause = _compute_mode(device, reading, shape.size, has_mounts)
            # The fabric only delays a first offer. Taking one back would fail a pod for good,
            # whose container would have started at its next try.
            is_new = (shape.resource, device.address.uuid) not in known
            if not cause and is_new and not state.usage.is_held(device):
                cause = reading.fabric_wait
            if cause:
                causes[device.place] = cause
    return causes


def _compute_mode(device: Device, reading: Reading, shares: int, has_mounts: bool) -> str | None:
    cure = f"`nvidia-smi -i {device.place.gpu} -c DEFAULT` ends that"
    if device.compute_mode == ComputeMode.PROHIBITED:
        return f"its compute mode PROHIBITED admits no CUDA program; {cure}"
    has_mps = has_mounts if reading.mps_runs is None else reading.mps_runs
    is_exclusive = device.compute_mode == ComputeMode.EXCLUSIVE_PROCESS
    if is_exclusive and shares > 1 and not has_mps:
        return (
            f"it has {shares} shares, but with no MPS daemon in sight its compute mode "
            f"EXCLUSIVE_PROCESS admits one process; {cure}"
        )
    return None
