"""Part of the observer: finds the pods that a scheduler preempted although a GPU had room.

Jobs ask for no CPU, so a pod is preempted only for one that asks for the same resource.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import inf
from typing import NamedTuple

from tests.chaos import excuses
from tests.chaos.evidence import (
    CREATE_COMPUTE,
    REBOOT,
    SWITCH,
    WHOLE,
    Evidence,
    Fault,
    Pod,
    clock,
    is_share,
)
from tests.chaos.holding import Places

PLACEMENTS = {
    "1g.10gb": (1, range(7)),
    "1g.20gb": (2, (0, 2, 4, 6)),
    "2g.20gb": (2, (0, 2, 4)),
    "3g.40gb": (4, (0, 4)),
    "4g.40gb": (4, (0,)),
    "7g.80gb": (8, (0,)),
    WHOLE: (8, (0,)),
}
"""The size and starts of each profile, on both models that have MIG."""
NEWS_SECONDS = 3
"""For the end of a pod to reach the planner, by way of its kubelet and agent."""
SETTLING_SECONDS = 15
"""Well over the time for which a GPU keeps a new MIG mode here."""


class Gpu(NamedTuple):
    node: str
    number: int


class Span(NamedTuple):
    since: float
    until: float

    def meets(self, start: float, end: float) -> bool:
        return start <= self.until and self.since <= end


def needless(
    evidence: Evidence, holds: Mapping, places: Places
) -> Iterator[tuple[Pod, str, Fault | None]]:
    """Each such victim, what had room, and the fault that excuses it."""
    for victim in (pod for pod in evidence.pods if pod.preempted):
        # The condition's time is rounded down, and a release is known only from the watch.
        at = Span(victim.preempted, max(victim.preempted + 1, victim.preemption_seen))
        preemptors = [
            pod
            for pod in evidence.pods
            if pod.profile == victim.profile and pod.priority > victim.priority
            if at.meets(pod.released or pod.submitted, _waited_until(pod) + NEWS_SECONDS)
        ]
        if not preemptors:
            yield victim, f"at {clock(at.since)}, although no waiting pod outranks it", None
        elif not any(pod.gpu for pod in preemptors):
            yield from _judge(evidence, holds, places, victim, preemptors)


def _judge(
    evidence: Evidence, holds: Mapping, places: Places, victim: Pod, preemptors: Sequence[Pod]
) -> Iterator[tuple[Pod, str, Fault | None]]:
    """The room must have been there from before the scheduler could see a preemptor.

    It must also suffice for every waiting pod that the planner may have promised a GPU.
    """
    went = min(victim.preempted, *(pod.released or pod.submitted for pod in preemptors))
    span = Span(went - NEWS_SECONDS, victim.preempted + 1)
    priority = min(pod.priority for pod in preemptors)
    rivals = {
        pod.name: pod.count
        for pod in evidence.pods
        if pod.priority >= priority or pod.holder not in pod.runs
        if span.meets(pod.submitted, _waited_until(pod))
    }
    taken = _taken(holds, places, span, rivals)
    with_mig = {Gpu(it.node, it.gpu) for it in evidence.changes if it.call == CREATE_COMPUTE}
    gpus = [
        gpu
        for gpu in sorted(with_mig)
        if any(
            taken.get(gpu, set()).isdisjoint(slots)
            for slots in _placements(evidence, gpu, victim.profile, span)
        )
    ]

    def suffice(some: Sequence[Gpu]) -> bool:
        if any(pod.count > 1 for pod in preemptors):
            nodes = [gpu.node for gpu in some]
            return max(map(nodes.count, nodes), default=0) >= sum(rivals.values())
        return len(some) >= sum(rivals.values())

    if suffice(gpus):
        hindered = {gpu: excuses.hindrance(evidence, gpu.node, *span) for gpu in gpus}
        faults = [excuses.missed_gate(evidence, pod) for pod in preemptors]
        faults += () if suffice([gpu for gpu in gpus if not hindered[gpu]]) else hindered.values()
        names = " or ".join(pod.name for pod in preemptors)
        room = ", ".join(f"GPU {gpu.number} of {gpu.node}" for gpu in gpus)
        what = f"at {clock(victim.preempted)} for {names}, with room on {room}"
        yield victim, what, next(filter(None, faults), None)


def _waited_until(pod: Pod) -> float:
    return pod.bound or pod.ended or inf


def _taken(holds: Mapping, places: Places, span: Span, rivals: Mapping) -> dict[Gpu, set[int]]:
    """The slots in use. A pod's device may have been promised to it ever since it was submitted."""
    taken = {}
    for (node, uuid), of_device in holds.items():
        for pod, _, admitted, started, released, busy_until in of_device:
            start = admitted if pod.name in rivals else pod.submitted
            made = places.made(node, uuid, started)
            if made and span.meets(start, max(released, busy_until, pod.ended or inf)):
                profile, _, first = made.instance.partition("@")
                slots = _slots(profile, int(first or 0))
                taken.setdefault(Gpu(node, made.gpu), set()).update(slots)
    return taken


def _slots(profile: str, start: int) -> range:
    return range(start, start + PLACEMENTS[profile][0])


def _placements(evidence: Evidence, gpu: Gpu, asked: str, span: Span) -> list[range]:
    """Where the policies let this GPU serve such a request."""
    profile = WHOLE if "/" in asked else asked
    terms = [it for it in evidence.terms if it.time <= span.until and gpu.number in it.gpus]
    if is_share(asked):
        is_offered = bool(terms) and (terms[-1].resource, terms[-1].profiles) == (asked, [WHOLE])
    else:
        is_offered = not any(profile in it.profiles for it in terms)
    log = [
        change
        for change in evidence.changes
        if change.node == gpu.node and change.gpu in (gpu.number, None)
        if change.call in (CREATE_COMPUTE, SWITCH, REBOOT) and change.time <= span.until
    ]
    is_carved = profile != WHOLE and bool(log) and log[-1].call == CREATE_COMPUTE
    may_switch = not any(
        change.call == SWITCH and span.meets(change.time, change.time + SETTLING_SECONDS)
        for change in log
    ) and not any(
        fault.kind.startswith(("mig-mode", "sharing-")) and span.meets(fault.start, fault.over)
        for fault in evidence.faults
    )
    starts = PLACEMENTS[profile][1] if is_offered and (is_carved or may_switch) else ()
    return [_slots(profile, start) for start in starts]
