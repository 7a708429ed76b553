"""Which of a node's devices no container could use, under any back end."""

from collections.abc import Mapping

from reslice.agent.runtime.delivery import Delivery
from reslice.agent.state.checkpoint import Checkpoint
from reslice.agent.state.node import NodeState, is_doomed
from reslice.agent.state.offers import Offers, unready
from reslice.model.annotations import Spec
from reslice.model.layouts import Slice


async def get_ready(
    delivery: Delivery, state: NodeState, offers: Offers, checkpoint: Checkpoint
) -> dict[Slice, str]:
    """Gets the devices ready for containers. Returns why a container could not use one."""
    wanted = {uuid for _, uuid in offers}.union(h.uuid for h in state.usage.holdings)
    obstacles = await delivery.prepare(state.devices, wanted)
    causes = {d.place: cause for d in state.devices if (cause := obstacles.of(d.uuids))}
    recent, mounts = checkpoint.offered_since_boot, delivery.settings.mounts
    return unready(state, offers, recent, has_mounts=bool(mounts)) | causes


def errors_of(unusable: Mapping[Slice, str], spec: Spec, node_error: str | None) -> dict[int, str]:
    """By GPU, why one of its devices is not offered, unless the node's own error says so."""
    return {
        place.gpu: f"{place.instance} is not offered: {cause}"
        for place, cause in unusable.items()
        # The planner would take an error of a GPU that awaits its switch for a failed switch.
        if cause != node_error and not is_doomed(spec, place)
    }
