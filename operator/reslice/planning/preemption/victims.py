"""Which pods may be evicted for which, and what a set of them costs."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping

from reslice.model.annotations import State
from reslice.model.layouts import Instance, Slice
from reslice.model.pods import Evictability, Pod
from reslice.model.policies import EvictionMode
from reslice.model.selectors import selects
from reslice.planning.gpus.fitting import compute_of
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.observed import Observed

Cost = tuple[float, int]
"""The highest `rank` among the victims, and their number."""

FREE: Cost = (-math.inf, 0)
HOPELESS: Cost = (math.inf, 0)

PodsByDevice = Mapping[int, Mapping[Instance, Pod]]
"""By GPU."""


def is_preempted(victim: Pod, pod: Pod) -> bool:
    return pod.may_preempt and victim.priority < pod.priority


def may_evict(victim: Pod, pod: Pod, moves: bool) -> bool:
    if victim.evictability is Evictability.FIXED:
        return False
    if any(selects(term.peers.selector, victim.labels) for term in pod.constraints.affinity):
        return False
    is_moved = (
        moves and victim.evictability is Evictability.MOVABLE and _standing(victim) < _standing(pod)
    )
    return is_moved or is_preempted(victim, pod)


def may_clear(pod: Pod, node: NodeInfo, slices: Iterable[Slice]) -> bool:
    """Whether it has the right to evict every pod in those slots, budgets and rate aside."""
    if (mode := node.observed.policy.spec.eviction) == EvictionMode.NEVER:
        return False
    pods, moves = pods_by_device(node.observed), mode == EvictionMode.DEFRAGMENT
    blockers = (
        pods.get(index, {}).get(other)
        for index, place in slices
        for gpu in [node.gpus[index]]
        for other in gpu.taken
        if gpu.rules.masks[other] & gpu.rules.masks[place]
    )
    return all(b and (b.terminating or may_evict(b, pod, moves)) for b in blockers)


def stands_in_for_scheduler(node: NodeInfo) -> bool:
    """Whether pods are evicted here only as the scheduler would under a static layout.

    It preempts for no DRA device. Each victim must then hold a device that the pod asks for.
    """
    return node.observed.is_dra and node.observed.policy.spec.eviction == EvictionMode.NEVER


def _standing(pod: Pod) -> tuple[int, bool, int]:
    """It falls along every chain of victims and their replacements, so none is a cycle."""
    return pod.priority, pod.evictability is not Evictability.MOVABLE, compute_of(pod.slices)


def moved_among(victims: Iterable[Pod], pod: Pod) -> list[Pod]:
    return [v for v in victims if not v.terminating and not is_preempted(v, pod)]


def slices_of(node: NodeInfo, victims: Collection[str]) -> Iterator[tuple[Slice, Pod]]:
    for gpu, known in pods_by_device(node.observed).items():
        yield from ((Slice(gpu, i), pod) for i, pod in known.items() if pod.uid in victims)


def rank(victim: Pod) -> int:
    """Returns its priority. A pod that asks not to be disrupted goes after all others."""
    return victim.priority + (victim.is_protected << 33)


def cost_of(victims: Iterable[Pod]) -> Cost:
    priorities = [rank(pod) for pod in victims if not pod.terminating]
    return max(priorities, default=-math.inf), len(priorities)


def pods_by_device(observed: Observed) -> PodsByDevice:
    """Only of unshared devices that would be free without their pod."""
    return observed.recall(_match)


def _match(observed: Observed) -> PodsByDevice:
    """A holder's name may be that of an earlier pod. The pod then seems to hold too much."""
    status, pods = observed.node.status, {pod.key: pod for pod in observed.bound if pod.node}
    held: dict[tuple[str, str], int] = {}
    doubtful = set()
    by_gpu: dict[int, dict[Instance, Pod]] = {}
    for gpu, holders in status.holders.items():
        states, shared = status.states.get(gpu, {}), status.shares.get(gpu, ())
        by_gpu[gpu] = known = {}
        for instance, key in holders.items():
            if (pod := pods.get(key)) and pod.admitted and instance not in shared:
                count = held[key, instance.profile] = held.get((key, instance.profile), 0) + 1
                if count > pod.slices.get(instance.profile, 0):
                    doubtful.add(key)
                elif states.get(instance) == State.USED:
                    known[instance] = pod
    if not doubtful:
        return by_gpu
    return {
        gpu: {instance: pod for instance, pod in known.items() if pod.key not in doubtful}
        for gpu, known in by_gpu.items()
    }
