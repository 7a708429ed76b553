"""Part of the observer: what memory a pod was promised, and who may be evicted."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from math import inf

from tests.chaos.evidence import PARTS, SMALL_GPU_MIB, VGPU, Pod, Terms, clock, is_share
from tests.chaos.holding import Places
from tests.chaos.preemption import PLACEMENTS

EDIT_SECONDS = 2
"""From when the harness sends an edit of a policy, until reslice should act on it."""
DECIDING_SECONDS = 5
"""An eviction that is on its way still lands when its pod has just found another place."""


def misplaced(pods: Sequence[Pod], places: Places) -> Iterator[str]:
    """Only of shares: a slice that was taken may be replaced by one like it."""
    for pod in pods:
        if (run := pod.runs.get(pod.holder)) and pod.assigned and is_share(pod.profile):
            got = sorted(places.at(pod.node, uuid, run.start)[0] or 0 for uuid in run.devices)
            if got != sorted(pod.assigned):
                yield f"{pod.name} on {pod.node} got GPUs {got}, not {pod.assigned}"


def wrong_limits(pods: Sequence[Pod]) -> Iterator[str]:
    for pod in pods:
        run = pod.runs.get(pod.holder)
        if run and pod.mib and is_share(pod.profile) and run.limits != (pod.mib,) * pod.count:
            yield f"{pod.name} on {pod.node} asked for {pod.mib} MiB, and got {list(run.limits)}"


def short_of_memory(pods: Sequence[Pod], terms: Sequence[Terms]) -> Iterator[str]:
    """A pod asks in the unit that its policy has when it is created.

    A later, smaller unit may apply once no gate holds the pod. One for several shares has a gate.
    """
    for pod in pods:
        run = pod.runs.get(pod.holder)
        versions = [it for it in terms if it.resource == pod.profile and it.unit]
        if run and versions and not pod.mib:
            ends = [*(it.time + EDIT_SECONDS for it in versions[1:]), inf]
            free = (pod.released or 0) - EDIT_SECONDS if pod.shares > 1 else 0
            unit = min(
                it.unit
                for it, end in zip(versions, ends, strict=True)
                if it.time <= run.start and pod.submitted <= end
                if it.time <= (pod.created or inf) or it.time >= free
            )
            if sum(run.limits) < pod.shares * unit:
                asked = f"{pod.shares} x {unit} MiB"
                yield f"{pod.name} on {pod.node} asked for {asked}, and got {list(run.limits)}"


def overcommitted(holds: Mapping) -> Iterator[str]:
    """Of the L4s. A request by memory counts as it asked, and any other pod as it was told."""

    def mib(pod: Pod) -> int:
        return pod.mib or sum(pod.runs[pod.holder].limits)

    for (node, uuid), of_device in holds.items():
        sized = [hold for hold in of_device if hold.pod.profile in (VGPU, PARTS)]
        for hold in sized:
            pods = [h.pod for h in sized if h.admitted <= hold.admitted < h.released]
            # No plugin can keep a plain pod from free shares, whoever has reserved the cores. One
            # that is made after the gate has opened may be admitted first.
            opened = hold.pod.released or inf
            cores = [pod.cores for pod in pods if pod.mib or (pod.created or 0) <= opened]
            is_crowded = sum(cores) > 100 or (100 in cores and len(cores) > 1)
            if (is_crowded and hold.pod.mib) or sum(map(mib, pods)) > SMALL_GPU_MIB:
                names = ", ".join(f"{pod.name} ({mib(pod)} MiB, {pod.cores}%)" for pod in pods)
                yield f"{uuid} of {node} at {clock(hold.admitted)}: {names}"


def is_outdated(pod: Pod, terms: Sequence[Terms]) -> bool:
    """Whether it was evicted behind its gate, after an edit had left no share that holds it."""
    if not pod.evicted or pod.released:
        return False
    versions = [it for it in terms if it.resource == pod.profile and it.time < pod.evicted]
    replaced = (old for old, new in pairwise(versions) if pod.submitted < new.time + EDIT_SECONDS)
    return any(
        _size(old) > _size(versions[-1]) or (old.unit and pod.mib / old.unit > versions[-1].holders)
        for old in replaced
    )


def _size(terms: Terms) -> int:
    """Of a share of memory, or else of the device. Only for comparing versions of one policy."""
    return terms.unit or max(PLACEMENTS[profile][0] for profile in terms.profiles)


def wrongly_evicted(pods: Sequence[Pod], terms: Sequence[Terms]) -> Iterator[str]:
    for victim in (pod for pod in pods if pod.evicted and not is_outdated(pod, terms)):
        claimants = [
            pod
            for pod in pods
            if pod is not victim
            and pod.submitted <= victim.evicted + 1  # The condition's time is rounded down.
            and victim.evicted < (pod.bound or pod.ended or inf) + DECIDING_SECONDS
            and pod.priority + victim.movable > victim.priority
        ]
        if not victim.node:
            yield f"{victim.name} at {clock(victim.evicted)}, although it had no node"
        elif victim.protected or not claimants:
            cause = "a budget protects it" if victim.protected else "no waiting pod outranks it"
            yield f"{victim.name} at {clock(victim.evicted)}, although {cause}"
