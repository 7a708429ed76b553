"""Judges a run by its evidence alone: `python -m tests.chaos.observer FOLDER`.

It shares no code with reslice, and blames reslice for whatever it cannot prove to be a fault's.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from pathlib import Path
from statistics import median

from tests.chaos import fairness, holding
from tests.chaos.counts import changes_made
from tests.chaos.evidence import (
    CREATE_COMPUTE,
    DESTROY_COMPUTE,
    FIT,
    MAKE,
    REBOOT,
    REMOVE,
    SWITCH,
    Change,
    Evidence,
    Fault,
    Pod,
    clock,
    is_share,
    load,
    resource_of,
)

PLUGIN_DOWN = {
    *("agent-kill", "agent-kill-creating", "agent-kill-destroying", "agent-kill-switching"),
    *("state-lost", "state-corrupt", "kubelet-restart", "reboot"),
}
"""An update is not among them: the old agent tells the scheduler before it stops."""
HARDWARE_FAILED = {"xid-gpu", "xid-instance", "outside-removal"}
"""Besides these, only `_overbooking` and `_stale_checkpoint` excuse anything."""
RECONNECTING_SECONDS = 60
"""From the start of an outage of the API server, until every watch is back."""
RETURN_SECONDS = 15
"""For a restarted agent to serve. Failing that, a kubelet's report stops the binds within 10 s."""
NOTICE_SECONDS = 10
"""For the Node to show a fault of the hardware. The agent reads the GPUs every 5 s."""
ADMISSION_SECONDS = 5
"""For a kubelet to decide on a pod that has been bound."""
REPORT_SECONDS = 30
"""For a restarted kubelet to report the pods that it has lost."""
BIND_SECONDS = 0.25
"""A bind that is under way when the Node shows a fault of the hardware still lands."""


@dataclass(frozen=True)
class Verdict:
    reached: Mapping[str, int]
    targets: Mapping[str, int]
    violations: Mapping[str, Sequence[str]]
    injected: Mapping[str, int]
    lost: Mapping[str, int]
    """Pods, by the kind of fault that excuses them."""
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
    blamed = defaultdict(list)
    for check, pod, what, excuse in harms:
        if not excuse:
            blamed[check].append(f"{pod.name} on {pod.node} {what}")
    return Verdict(
        reached={
            "pods": len({pod.job for pod in evidence.pods if _finished(pod)}),
            **changes_made(evidence.changes, evidence.reports),
            "faults": len(evidence.faults),
            "sized": sum(bool(pod.mib) and _finished(pod) for pod in evidence.pods),
            "ordered": sum(p.gated and not p.mib and _finished(p) for p in evidence.pods),
            "evictions": sum(bool(pod.evicted) for pod in evidence.pods),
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
            "GPUs with too much memory or cores given out": list(fairness.overcommitted(holds)),
            "pods evicted without the right": list(fairness.wrongly_evicted(evidence.pods)),
            "pods started without their device": blamed["device"],
            "failed admissions caused by a repartition, switch or reshape": blamed["admission"],
            "pods that failed otherwise": blamed["failure"],
            "servable pods that did not finish": _unfinished(evidence.pods),
            "leftovers": evidence.leftovers,
            "crashes, hangs and tracebacks": evidence.crashes,
        },
        injected=Counter(fault.kind for fault in evidence.faults),
        lost=Counter({pod.name: excuse.kind for _, pod, _, excuse in harms if excuse}.values()),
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
            excuse = _outage(evidence, pod, faults) or _overbooking(evidence, pod)
            excuse = excuse or _stale_checkpoint(evidence, pod, faults)
            yield "admission", pod, f"at {clock(pod.rejected)}: {pod.message}", excuse
        elif pod.phase == "Failed" and not (pod.deleted or pod.evicted or pod.preempted):
            excuse = _interruption(evidence, pod, faults)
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
            and pod.arrived <= _noticed(evidence, fault)
            and last is not None
            and last.call == REMOVE
            and fault.start <= last.time <= _noticed(evidence, fault)
        )
        what = f"got {uuid} at {clock(start)}, which was no {pod.profile} then"
        yield "device", pod, what, next(removals, None)


def _outage(evidence: Evidence, pod: Pod, faults: Sequence[Fault]) -> Fault | None:
    """The fault during which the pod was rejected, or bound to a device that was away."""
    for time in (pod.rejected, pod.bound or 0):
        for fault in faults:
            end = _recovery(evidence, fault, pod.profile)
            # A faulty device stays away, but those of a plugin that is back must be given out.
            decided = _deadline(evidence, end, ADMISSION_SECONDS)
            is_late = fault.kind in PLUGIN_DOWN and pod.rejected > decided
            if fault.start <= time <= end and not is_late and not _runs_through(pod, fault):
                return fault
    return None


def _runs_through(pod: Pod, fault: Fault) -> bool:
    """A restarted kubelet admits its pods again, but asks no plugin about a running container."""
    run = pod.runs.get(pod.holder)
    if not run or fault.kind == "reboot" or pod.deleted or pod.evicted or pod.preempted:
        return False
    return run.start < fault.start and pod.rejected < (run.end or inf)


def _overbooking(evidence: Evidence, pod: Pod) -> Fault | None:
    """After an outage, the scheduler can forget pods that it has bound.

    That is proven only if the node's pods ask for more than it has offered at any time since well
    before. A count that reslice has lowered is therefore no excuse.
    """
    bound = pod.bound or 0
    recent = (f for f in evidence.faults if 0 <= bound - f.start <= RECONNECTING_SECONDS)
    if not (outage := next((f for f in recent if f.kind == "api-outage"), None)):
        return None
    counts = [c for c in evidence.counts if c.node == pod.node and c.time <= pod.rejected]
    since = outage.start - RECONNECTING_SECONDS
    first = max((c.time for c in counts if c.time <= since), default=-inf)
    resource = resource_of(pod.profile)
    most = max(
        (int(c.by_resource.get(resource, 0)) for c in counts if c.time >= first), default=inf
    )
    asked = sum(
        other.count
        for other in evidence.pods
        if (other.node, other.profile) == (pod.node, pod.profile)
        and (other.bound or inf) <= bound < min(other.ended or inf, other.deleted or inf)
    )
    return outage if asked > most else None


def _stale_checkpoint(evidence: Evidence, pod: Pod, faults: Sequence[Fault]) -> Fault | None:
    """A kubelet frees no device until it has admitted its first batch of pods.

    So in that batch, a pod finds no room in the place of one that has gone since the restart.
    """
    for fault in (fault for fault in faults if fault.kind == "kubelet-restart"):
        later = (time for node, time in evidence.syncs if node == pod.node and time > fault.start)
        is_first = pod.arrived == min(later, default=inf)
        gone = (
            (other.node, other.profile) == (pod.node, pod.profile)
            and (other.arrived or inf) < fault.start < (other.ended or inf) < pod.rejected
            and (other.rejected or inf) > fault.start
            for other in evidence.pods
        )
        if is_first and "number of devices unavailable" in pod.message and any(gone):
            return fault
    return None


def _recovery(evidence: Evidence, fault: Fault, profile: str) -> float:
    """When the fault's excuse ends: once reslice has recovered, or should have.

    A fault from which nothing was seen to recover excuses nothing.
    """
    if fault.kind in HARDWARE_FAILED:
        return _noticed(evidence, fault) + BIND_SECONDS if fault.noticed else 0
    if fault.kind not in PLUGIN_DOWN:
        return 0
    wanted = fault.node, resource_of(profile)
    times = (time for *key, time in evidence.listings if tuple(key) == wanted)
    listed = min((time for time in times if time > fault.start), default=0)
    return min(listed, _deadline(evidence, fault.restarted or fault.start, RETURN_SECONDS))


def _noticed(evidence: Evidence, fault: Fault) -> float:
    return min(fault.noticed or 0, _deadline(evidence, fault.start, NOTICE_SECONDS))


def _deadline(evidence: Evidence, since: float, seconds: float) -> float:
    """So long after `since`, or later if an outage of the API server held up the news."""
    due = since + seconds
    outages = (f.start for f in evidence.faults if f.kind == "api-outage" and f.start <= due)
    return max([due, *(start + RECONNECTING_SECONDS for start in outages)])


def _interruption(evidence: Evidence, pod: Pod, faults: Sequence[Fault]) -> Fault | None:
    """A reboot ends every pod, and a killed kubelet those whose containers it was starting."""
    up = pod.runs["main"].start if "main" in pod.runs else inf
    for fault in faults:
        until = {"reboot": pod.ended, "kubelet-restart": min(up, pod.ended)}.get(fault.kind, 0)
        reported = _deadline(evidence, fault.restarted or fault.start, REPORT_SECONDS)
        if (pod.arrived or inf) <= fault.start <= until and pod.ended <= reported:
            return fault
    return None


def _finished(pod: Pod) -> bool:
    if (pod.evicted or pod.preempted) and not pod.deleted:
        return False
    return "main" in pod.runs and bool(pod.ended and (pod.phase == "Succeeded" or pod.deleted))


def _unfinished(pods: Sequence[Pod]) -> list[str]:
    done = {pod.job for pod in pods if _finished(pod)}
    last = {pod.job: pod for pod in pods if pod.job not in done}
    return [f"{p.name} ({p.count} x {p.profile}, node {p.node}): {p.phase}" for p in last.values()]


def _gaps(evidence: Evidence) -> dict[str, float]:
    profiles = {pod.profile for pod in evidence.pods}
    seconds = defaultdict(list)
    for fault in evidence.faults:
        if end := max((_recovery(evidence, fault, profile) for profile in profiles), default=0):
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
    lost = sum(verdict.lost.values())
    lines.append(f"{lost:>6} pods lost to the faults above, as with any device plugin")
    return "\n".join([*lines, "PASSED" if verdict.passed else "FAILED"])


def report(folder: Path) -> int:
    verdict = judge(load(folder))
    print(render(verdict))
    return 0 if verdict.passed else 1


if __name__ == "__main__":
    sys.exit(report(Path(sys.argv[1])))
