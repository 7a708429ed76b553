"""Which requests an edit of a SharingPolicy has left without any device that could hold them.

A pod's resources are fixed at admission. Only a new pod is sized by the new terms.
"""

from collections.abc import Iterator
from functools import partial

from reslice.model.layouts import WHOLE
from reslice.model.pods import Pod
from reslice.model.profiles import WHOLE_PROFILE, kind_of
from reslice.model.requests import ContainerRequest
from reslice.model.sharing import digest_of
from reslice.planning.demand.groups import Group
from reslice.planning.memo import Memo
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.sharing.pools import SharePool
from reslice.planning.state import CycleState


def outdated_groups(state: CycleState) -> Iterator[Group]:
    """Yields such groups of gated pods."""
    digests = Memo(partial(digest_of, state.snapshot.sharing))
    for group in state.entries.gated.values():
        pod = group.first.pod
        if (request := pod.memory_request) and request.terms:
            now = digests[request.resources]
            # Without a policy, a new pod with plain shares would be the very same.
            if now != request.terms and (now or pod.asks_by_memory) and _fits_nowhere(state, pod):
                yield group


def _fits_nowhere(state: CycleState, pod: Pod) -> bool:
    containers = pod.memory_request.containers if pod.memory_request else ()
    allowed = state.filters.candidates.match(pod.constraints)
    return not any(
        all(_could_hold(pool, container) for container in containers)
        for pool, nodes in state.nodes.by(_idle_pool).items()
        if nodes & allowed.selector & allowed.affinity
    )


def _idle_pool(node: NodeInfo) -> SharePool:
    return node.observed.pool.emptied()


def _could_hold(pool: SharePool, container: ContainerRequest) -> bool:
    kind = kind_of(container.resource)
    offered = [(p, d) for of_gpu in pool.when_idle.values() for p, d in of_gpu.items()]
    shared = [(profile, device) for profile, device in offered if device.kind == kind]
    if not shared:  # Without its policy, nvidia.com/gpu stands for a whole GPU again.
        return kind == WHOLE_PROFILE and container.shares == 1
    fitting = [profile for profile, device in shared if not device.objection_when_empty(container)]
    return len(fitting) >= container.count or any(profile != WHOLE.profile for profile in fitting)
