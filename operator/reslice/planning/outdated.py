"""Which requests an edit of a SharingPolicy has left without any device that could hold them.

A pod's resources are fixed at admission. Only a new pod is sized by the new terms.
"""

from functools import partial

from reslice.model.layouts import WHOLE
from reslice.model.pods import Pod
from reslice.model.profiles import WHOLE_PROFILE, kind_of
from reslice.model.reasons import Reason
from reslice.model.requests import ContainerRequest, MemoryRequest
from reslice.model.sharing import digest_of
from reslice.planning.memo import Memo
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.sharing.pools import SharePool
from reslice.planning.sharing.requests import request_text
from reslice.planning.state import CycleState

OUTDATED = (
    "Its SharingPolicy has changed, and no share could now hold its {}. A pod's resources cannot "
    "be changed, so {}."
)


def mark_outdated(state: CycleState) -> None:
    """Tells such gated pods, so that no place is sought for them."""
    digests = Memo(partial(digest_of, state.snapshot.sharing))
    for group in state.entries.gated.values() if state.snapshot.has_all_sharing else ():
        pod = group.first.pod
        request = pod.memory_request
        if (
            not (request and request.terms)
            or (terms := digests[request.resources]) == request.terms
        ):
            continue
        if _fits_nowhere(state, pod, request) if terms else _is_unshared(pod, request):
            reason = Reason.TOO_LARGE if terms else Reason.NOT_SHARED
            for entry in group.entries:
                remedy = "it will be evicted" if entry.pod.has_controller else "create it anew"
                state.mark_waiting(entry, reason, OUTDATED.format(request_text(entry.pod), remedy))
                state.outdated[entry.key] = entry.pod


def _is_unshared(pod: Pod, request: MemoryRequest) -> bool:
    """Without its policy, nvidia.com/gpu stands for a whole GPU again.

    Plain shares are left alone, since a new pod would ask for the very same.
    """
    containers = request.containers
    is_whole = all(kind_of(c.resource) == WHOLE_PROFILE and c.shares == 1 for c in containers)
    return pod.asks_by_memory and not is_whole


def _fits_nowhere(state: CycleState, pod: Pod, request: MemoryRequest) -> bool:
    """Not if no node has such shares: its pool may have been scaled to zero."""
    selected, kinds = state.filters.selected(pod), set(map(kind_of, request.resources))
    pools = [pool for pool, nodes in state.nodes.by(_idle_pool).items() if nodes & selected]
    return any(not kinds.isdisjoint(pool.kinds) for pool in pools) and not any(
        all(_could_hold(pool, container) for container in request.containers) for pool in pools
    )


def _idle_pool(node: NodeInfo) -> SharePool:
    return node.observed.pool.emptied()


def _could_hold(pool: SharePool, container: ContainerRequest) -> bool:
    kind = kind_of(container.resource)
    offered = [(p, d) for of_gpu in pool.when_idle.values() for p, d in of_gpu.items()]
    shared = [(profile, device) for profile, device in offered if device.kind == kind]
    if not shared:
        return kind == WHOLE_PROFILE and container.shares == 1
    # Under a larger unit a device has fewer shares. A new plain pod would ask for as many again.
    fitting = [
        profile
        for profile, device in shared
        if not device.objection_when_empty(container)
        and (container.plain or container.shares <= device.total)
    ]
    return len(fitting) >= container.count or any(profile != WHOLE.profile for profile in fitting)
