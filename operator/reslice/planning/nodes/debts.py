"""The scheduler's arithmetic: a node's allocatable, less the requests of all pods bound to it.

A request that no slice on offer covers hides an idle slice of its profile, from waiting pods and
from the agent's placeholder alike.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from reslice.model.annotations import State
from reslice.model.layouts import WHOLE
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.profiles import MIG_PREFIX, resource_of
from reslice.planning.gpus.gpuinfo import Gpus
from reslice.planning.sharing.pools import SharePool
from reslice.planning.sharing.requests import wanted_by

_NEVER_OFFERED = (State.INCOMPLETE, State.SPLIT, State.FAULTY)


def unrequested(node: Node, bound: Sequence[Pod]) -> dict[str, int]:
    left = dict(node.allocatable)
    for pod in bound:
        for resource, amount in pod.requests.items():
            left[resource] = left.get(resource, 0) - amount
    return left


def is_unserved(node: Node, gpus: Gpus) -> bool:
    """Whether it reports idle slices while the scheduler sees none at all.

    The kubelet zeroes the counts of a plugin that has gone, and nobody corrects its annotations.
    """
    for gpu, info in gpus.items():
        for instance in info.idle:
            if instance == WHOLE or instance.profile in info.traits.shared:
                continue
            if node.allocatable.get(resource_of(instance.profile)) != 0:
                return False
            if node.status.states[gpu].get(instance) == State.FREE:
                return not any(n and r.startswith(MIG_PREFIX) for r, n in node.allocatable.items())
    return False


def owed_to_bound_pods(
    node: Node, bound: Sequence[Pod], gpus: Gpus, pool: SharePool, is_impaired: bool
) -> Mapping[str, int]:
    """The requests of bound pods that await admission, or whose device is not on offer.

    The pod and the Node are watched apart, so either may show the admission first.
    """
    uncovered: dict[str, int] = {}
    for pod in bound:
        for profile, count in pod.slices.items():
            uncovered[profile] = uncovered.get(profile, 0) + count
    is_plain = not (is_impaired or WHOLE.profile in uncovered or pool.kinds)
    nameless = -sum(map(len, node.status.holders.values()))
    for gpu in gpus.values():
        nameless += len(gpu.taken)
        for profile, _ in gpu.taken:
            uncovered[profile] = uncovered.get(profile, 0) - 1
    # That count is right only if each taken slice is on offer, and has a holder with a name.
    if nameless or not is_plain:
        uncovered = _uncovered_requests(node, bound, gpus, pool)
    owed = {profile: count for profile, count in uncovered.items() if count > 0}
    if new := [pod for pod in bound if pod.slices and not pod.admitted]:
        holding = {key for holders in node.status.holders.values() for key in holders.values()}
        unadmitted = sum((Counter(p.slices) for p in new if p.key not in holding), Counter[str]())
        # Not every holder of a share is named, so for shares only the count can tell.
        shared = set(map(resource_of, pool.kinds))
        named = {kind: n for kind, n in unadmitted.items() if resource_of(kind) not in shared}
        return Counter(owed) | Counter(named)
    return owed


def unclaimed_shares(node: Node, bound: Sequence[Pod], kind: str) -> int:
    """Shares that the agent has handed to pods which are not yet seen to be bound."""
    resource = resource_of(kind)
    tallies = (tally for gpu in node.status.shares.values() for tally in gpu.values())
    used = sum(tally.used for tally in tallies if tally.resource == resource)
    return used - sum(pod.requests.get(resource, 0) for pod in bound)


def _uncovered_requests(
    node: Node, bound: Sequence[Pod], gpus: Iterable[int], pool: SharePool
) -> Counter[str]:
    """By kind, judged holder by holder. Only devices on `gpus` can cover a request."""
    shared = set(map(resource_of, pool.kinds))
    asked = {pod.key: Counter(wanted_by(pod, shared)) for pod in bound}
    offered: Counter[str] = Counter()
    nameless: Counter[str] = Counter()
    for gpu in gpus:
        holders, draining = node.status.holders.get(gpu, {}), node.spec.drains.get(gpu, ())
        for instance, state in node.status.states[gpu].items():
            profile, request = instance.profile, asked.get(holders.get(instance, ""))
            if state in _NEVER_OFFERED or instance in node.status.shares.get(gpu, ()):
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
    for device in pool.in_use.values():
        nameless[device.kind] += device.total - device.free
    return sum(asked.values(), Counter[str]()) - nameless
