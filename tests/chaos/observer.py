"""Judges a run by its evidence alone: `python -m tests.chaos.observer FOLDER`.

It shares no code with reslice, and blames reslice for whatever it cannot prove to be a fault's.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from tests.chaos import excuses, fairness, holding, preemption
from tests.chaos.counts import changes_made
from tests.chaos.evidence import (
    CREATE_COMPUTE,
    DESTROY_COMPUTE,
    FIT,
    MAKE,
    REBOOT,
    REMOVE,
    SECOND_SCHEDULER,
    SWITCH,
    Change,
    Evidence,
    Fault,
    Pod,
    clock,
    is_share,
    load,
)


@dataclass(frozen=True)
class Verdict:
    reached: Mapping[str, int]
    targets: Mapping[str, int]
    violations: Mapping[str, Sequence[str]]
    injected: Mapping[str, int]
    lost: Mapping[str, int]
    """Pods, by the kind of fault that excuses them."""
    outdated: int
    """Waiting pods that were replaced, because their policy no longer had what they asked for."""
    gaps: Mapping[str, float]
    """By kind of fault, the median seconds for which it excused failures."""

    @property
    def passed(self) -> bool:
        enough = all(self.reached[name] >= target for name, target in self.targets.items())
        return enough and not any(self.violations.values())


def judge(evidence: Evidence) -> Verdict:
    holds, reboots = defaultdict(list), defaultdict(list)
    for change in evidence.changes:
        reboots[change.node] += [change.time] if change.call == REBOOT else []
    for pod in evidence.pods:
        for hold in holding.holds_of(pod, reboots[pod.node]):
            holds[pod.node, hold.uuid].append(hold)
    places = holding.Places(evidence.changes)
    harms = list(_harms(evidence, reboots))
    harms += (("preemption", *harm) for harm in preemption.needless(evidence, holds, places))
    blamed = defaultdict(list)
    for check, pod, what, excuse in harms:
        if not excuse:
            blamed[check].append(f"{pod.name} on {pod.node} {what}")
    finished = list(filter(_finished, evidence.pods))
    return Verdict(
        reached={
            "pods": len({pod.job for pod in finished}),
            **changes_made(evidence.changes, evidence.reports),
            "faults": len(evidence.faults),
            "sized": sum(bool(pod.mib) for pod in finished),
            "ordered": sum(p.ordered and p.gated and not p.mib for p in finished),
            "shares": sum(pod.shares > 1 for pod in finished),
            "second": sum(pod.scheduler == SECOND_SCHEDULER for pod in finished),
            "preemptions": sum(bool(pod.preempted) for pod in evidence.pods),
            "evictions": sum(bool(pod.evicted and pod.node) for pod in evidence.pods),
        },
        targets=evidence.targets,
        violations={
            "used instances destroyed": list(
                holding.destroyed_in_use(evidence.changes, holds, evidence.faults)
            ),
            "mode switches under a pod or process": list(
                holding.switched_in_use(evidence.changes, holds, evidence.faults)
            ),
            "double assignments": list(holding.double_assignments(holds)),
            "shared and exclusive holders together": list(holding.mixed_holders(holds)),
            "more holders than a policy ever allowed": list(
                holding.overshared(holds, places, evidence.terms)
            ),
            "pods on other GPUs than assigned": list(fairness.misplaced(evidence.pods, places)),
            "pods with other limits than theirs": list(fairness.wrong_limits(evidence.pods)),
            "pods with less memory than they asked for": list(
                fairness.short_of_memory(evidence.pods, evidence.terms)
            ),
            "GPUs with too much memory or cores given out": list(fairness.overcommitted(holds)),
            "pods evicted without the right": list(
                fairness.wrongly_evicted(evidence.pods, evidence.terms)
            ),
            "pods preempted needlessly": blamed["preemption"],
            "requests by memory that the webhook missed": blamed["webhook"],
            "pods started without their device": blamed["device"],
            "failed admissions": blamed["admission"],
            "pods that failed otherwise": blamed["failure"],
            "servable pods that did not finish": _unfinished(evidence.pods),
            "leftovers": evidence.leftovers,
            "crashes, hangs and tracebacks": [*evidence.crashes, *_unprovoked(evidence)],
        },
        injected=Counter(fault.kind for fault in evidence.faults),
        lost=Counter({pod.name: excuse.kind for _, pod, _, excuse in harms if excuse}.values()),
        outdated=sum(fairness.is_outdated(pod, evidence.terms) for pod in evidence.pods),
        gaps=_gaps(evidence),
    )


def _harms(evidence: Evidence, reboots: Mapping) -> Iterator[tuple[str, Pod, str, Fault | None]]:
    """The check, the pod, what happened to it, and the fault that excuses it."""
    history = defaultdict(list)
    for change in evidence.changes:
        if change.call in (CREATE_COMPUTE, DESTROY_COMPUTE, MAKE, REMOVE, FIT, SWITCH):
            history[change.node, change.uuid] += [] if change.status else [change]
    for pod in evidence.pods:
        faults = [
            fault
            for fault in evidence.faults
            if fault.node == pod.node and (fault.profiles is None or pod.profile in fault.profiles)
        ]
        if run := pod.runs.get(pod.holder):
            if len(set(run.devices)) != pod.count:
                yield "device", pod, f"got {list(run.devices)} at {clock(run.start)}", None
            for uuid in run.devices:
                changes = history[pod.node, uuid]
                yield from _absence(evidence, pod, uuid, changes, reboots[pod.node], faults)
        if pod.rejected:
            excuse = excuses.rejection(evidence, pod, faults)
            yield "admission", pod, f"at {clock(pod.rejected)}: {pod.message}", excuse
        elif pod.untranslated:
            what = f"at {clock(pod.submitted)}: {pod.profile}"
            yield "webhook", pod, what, excuses.missed_webhook(evidence, pod)
        elif pod.phase == "Failed" and not (pod.deleted or pod.evicted or pod.preempted):
            excuse = excuses.interruption(evidence, pod, faults)
            yield "failure", pod, f"at {clock(pod.ended)}: {pod.message}", excuse


def _absence(
    evidence: Evidence,
    pod: Pod,
    uuid: str,
    history: Sequence[Change],
    reboots: Sequence[float],
    faults: Sequence[Fault],
) -> Iterator:
    start = pod.runs[pod.holder].start
    last = next((change for change in reversed(history) if change.time <= start), None)
    if last is not None and last.call in (FIT, SWITCH):
        # The log does not say which way a switch went, so the harness looks, a moment later.
        switched = any(start < change.time < (pod.found_mig or 0) for change in history)
        exists = "/" in pod.profile and (switched or not pod.found_mig)
    else:
        exists = (
            last is not None
            and last.call in (CREATE_COMPUTE, MAKE)
            and (last.instance.partition("@")[0] == pod.profile or is_share(pod.profile))
            and not any(last.time < time < start for time in reboots)
        )
    if not exists:
        # Only a pod that had the device before anyone could know that it was gone.
        removals = (
            fault
            for fault in faults
            if fault.kind == "outside-removal"
            and pod.arrived <= excuses.noticed(evidence, fault)
            and last is not None
            and last.call == REMOVE
            and fault.start <= last.time <= excuses.noticed(evidence, fault)
        )
        what = f"got {uuid} at {clock(start)}, which was no {pod.profile} then"
        yield "device", pod, what, next(removals, None)


def _finished(pod: Pod) -> bool:
    if (pod.evicted or pod.preempted) and not pod.deleted:
        return False
    return "main" in pod.runs and bool(pod.ended and (pod.phase == "Succeeded" or pod.deleted))


def _unfinished(pods: Sequence[Pod]) -> list[str]:
    done = {pod.job for pod in pods if _finished(pod)}
    last = {pod.job: pod for pod in pods if pod.job not in done}
    return [f"{p.name} ({p.count} x {p.profile}, node {p.node}): {p.phase}" for p in last.values()]


def _unprovoked(evidence: Evidence) -> Iterator[str]:
    """The keeper hides a crash or a hang from the harness, but logs it."""
    signals = (f for f in evidence.faults if f.kind.startswith(("agent-kill", "agent-freeze")))
    struck = Counter(fault.node for fault in signals)
    for node, causes in evidence.restarts.items():
        if len(causes) > struck[node]:
            yield f"the agent of {node} was struck {struck[node]} times, and ended: {causes}"


def _gaps(evidence: Evidence) -> dict[str, float]:
    profiles = {pod.profile for pod in evidence.pods}
    seconds = defaultdict(list)
    for fault in evidence.faults:
        if end := max(
            (excuses.recovery(evidence, fault, profile) for profile in profiles), default=0
        ):
            seconds[fault.kind].append(end - fault.start)
    return {kind: median(values) for kind, values in seconds.items()}


def render(verdict: Verdict) -> str:
    lines = [f"{'Fault':<24}{'Injected':>9}{'Pods lost':>11}{'Median gap':>12}"]
    for kind, count in sorted(verdict.injected.items()):
        gap = f"{verdict.gaps[kind]:.1f} s" if kind in verdict.gaps else ""
        lines.append(f"{kind:<24}{count:>9}{verdict.lost.get(kind, 0):>11}{gap:>12}".rstrip())
    lines.append("")
    lines += (f"{verdict.reached[k]:>6} {k} (at least {n})" for k, n in verdict.targets.items())
    for check, found in verdict.violations.items():
        lines += [f"{len(found):>6} {check}", *(f"         {what}" for what in found)]
    for cause, kinds in excuses.CAUSES.items():
        lines.append(f"{sum(verdict.lost.get(kind, 0) for kind in kinds):>6} pods lost to {cause}")
    lines.append(f"{verdict.outdated:>6} gated pods replaced after an edit of their shares")
    return "\n".join([*lines, "PASSED" if verdict.passed else "FAILED"])


def report(folder: Path) -> int:
    verdict = judge(load(folder))
    print(render(verdict))
    return 0 if verdict.passed else 1


if __name__ == "__main__":
    sys.exit(report(Path(sys.argv[1])))
