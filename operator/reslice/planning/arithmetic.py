"""The scheduler's arithmetic: a node's allocatable, less the requests of all pods bound to it.

A request that no slice on offer covers hides an idle slice of its profile, from waiting pods and
from the agent's placeholder alike.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from reslice.model.annotations import State
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.profiles import MIG_PREFIX, resource_of
from reslice.planning.spaces import Spaces

_NEVER_OFFERED = (State.INCOMPLETE, State.SPLIT, State.FAULTY)


def is_unserved(node: Node, spaces: Spaces) -> bool:
    """Whether it reports idle slices while the scheduler sees none at all.

    The kubelet zeroes the counts of a plugin that has gone, and nobody corrects its annotations.
    """
    for gpu, space in spaces.items():
        for instance in space.idle:
            if node.allocatable.get(resource_of(instance.profile)) != 0:
                return False
            if node.status.states[gpu].get(instance) == State.FREE:
                return not any(n and r.startswith(MIG_PREFIX) for r, n in node.allocatable.items())
    return False


def uncovered_requests(node: Node, bound: Sequence[Pod], gpus: Iterable[int]) -> Counter[str]:
    """By profile, judged holder by holder. Only slices on `gpus` can cover a request."""
    asked = {pod.key: Counter(pod.slices) for pod in bound}
    offered: Counter[str] = Counter()
    nameless: Counter[str] = Counter()
    for gpu in gpus:
        holders, draining = node.status.holders.get(gpu, {}), node.spec.drains.get(gpu, ())
        for instance, state in node.status.states[gpu].items():
            profile, request = instance.profile, asked.get(holders.get(instance, ""))
            if state in _NEVER_OFFERED:
                continue
            if state == State.FREE:
                offered[profile] += instance not in draining
            elif request is None:
                nameless[profile] += 1
            elif request[profile]:  # Otherwise the pod holds it under another resource name.
                request[profile] -= 1
                offered[profile] += instance not in draining
    # An init container's slice stays on offer and a foreign process's does not. Neither has a
    # holder's name, so only the count tells them apart.
    for profile, count in nameless.items():
        if (allocatable := node.allocatable.get(resource_of(profile))) is not None:
            nameless[profile] = min(count, max(allocatable - offered[profile], 0))
    return sum(asked.values(), Counter[str]()) - nameless
