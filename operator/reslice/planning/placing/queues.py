"""The order in which waiting pods are served."""

from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter

from reslice.model.pods import Pod
from reslice.planning.gpus.fitting import compute_of

SENIORITY_SECONDS = 1200
"""For each compute slice. Large pods fit in fewer places, so they choose first."""
MOST_SENIORITY = 8 * SENIORITY_SECONDS
"""Which bounds for how long younger pods can go ahead of a small one."""
LEAD_IN_LINE = 1.5

_AGE = attrgetter("created", "key")

Rank = tuple[int, float, str]


def rank(pod: Pod) -> Rank:
    seniority = min(SENIORITY_SECONDS * compute_of(pod.slices), MOST_SENIORITY)
    return -pod.priority, pod.created - seniority, pod.key


def rank_in_line(pod: Pod) -> Rank:
    """Behind the gate nobody jumps the queue, so large pods can be given more of a lead."""
    seniority = min(SENIORITY_SECONDS * compute_of(pod.slices), MOST_SENIORITY)
    return -pod.priority, pod.created - LEAD_IN_LINE * seniority, pod.key


class Queue:
    """Pods that differ only in age, oldest first. If one finds no place, none does."""

    def __init__(self, pods: list[Pod]) -> None:
        self.pods = sorted(pods, key=_AGE)
        self.wanted = pods[0].slices
        self.compute = compute_of(self.wanted)
        self.priority = pods[0].priority
        self.served = 0
        """How many pods, from the front, have been dealt with."""

    @property
    def waiting(self) -> list[Pod]:
        return self.pods[self.served :]

    @property
    def head(self) -> Pod | None:
        return self.pods[self.served] if self.served < len(self.pods) else None

    def serve(self, pod: Pod) -> None:
        """Out of turn."""
        at = next(at for at, other in enumerate(self.pods) if other is pod)
        self.pods.insert(self.served, self.pods.pop(at))
        self.served += 1


def queues_of(pods: Iterable[Pod], kind: Callable[[Pod], Hashable]) -> list[Queue]:
    groups: dict[Hashable, list[Pod]] = {}
    for pod in pods:
        groups.setdefault((pod.priority, kind(pod)), []).append(pod)
    return sorted(map(Queue, groups.values()), key=lambda queue: rank(queue.pods[0]))
