"""Which containers exceed their allowance, which processes must end, and what pods are told."""

import errno
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from signal import Signals
from typing import NamedTuple

from reslice.agent.metering.accounts import Account, Charge, Container, Limit
from reslice.agent.metering.processes import Process
from reslice.kube.events import REFRESH_SECONDS, Notice, Subject
from reslice.model.layouts import WHOLE
from reslice.model.text import counted

TERMINATION_SECONDS = 10
"""From SIGTERM to SIGKILL."""
GAP_SECONDS = 30
"""Across a longer time without a reading, nobody knows that an excess was continuous."""
EXCEEDED = "GpuMemoryExceeded"
KILLED = "GpuProcessKilled"
LINGER_SECONDS = REFRESH_SECONDS + 60
"""Outlasts the longest pause between two posts, so that the last figures are not lost."""


class Sent(NamedTuple):
    signal: Signals
    at: float


@dataclass(frozen=True, slots=True)
class Excess:
    """Lasts while every reading shows the container above its allowance."""

    account: Account
    limit: Limit
    peak_mib: int
    since: float
    """Begins anew when Kill comes into force, so that each container gets its grace period."""
    sent: Mapping[Process, Sent] = field(default_factory=dict)


Excesses = dict[tuple[Container, str], Excess]


def excesses(before: Excesses, accounts: Iterable[Account], now: float) -> Excesses:
    return {
        account.key: _continued(before.get(account.key), account, limit, now)
        for account in accounts
        if (limit := account.limit) and limit.rule
        if account.device.is_fresh(now) and account.mib > limit.mib
    }


def _continued(old: Excess | None, account: Account, limit: Limit, now: float) -> Excess:
    if (
        old is None
        or old.limit.kills != limit.kills
        or account.device.read_at - old.account.device.read_at > GAP_SECONDS
    ):
        return Excess(account, limit, account.mib, now)
    present = {charge.sighting.process for charge in account.charges}
    sent = {process: sent for process, sent in old.sent.items() if process in present}
    return Excess(account, limit, max(old.peak_mib, account.mib), old.since, sent)


def signals_due(excess: Excess, sent: Mapping[Process, Sent]) -> Iterator[tuple[Charge, Signals]]:
    """`sent` covers all devices. Only a reading proves that time has passed, never the clock."""
    rule, read_at = excess.limit.rule, excess.account.device.read_at
    if not (rule and excess.limit.kills):
        return
    if max(read_at - excess.since, 0) < rule.grace_period_seconds:
        return
    for charge in _offenders(excess, sent):
        last = sent.get(charge.sighting.process)
        if last is None:
            yield charge, Signals.SIGTERM
        elif last.signal == Signals.SIGTERM and read_at - last.at >= TERMINATION_SECONDS:
            yield charge, Signals.SIGKILL


def _offenders(excess: Excess, sent: Mapping[Process, Sent]) -> Iterator[Charge]:
    """As few as will do. One that was told to end stays first, although it may be shrinking."""
    # An MPS server may hold other containers' memory, and its end would be theirs too.
    charges = [c for c in excess.account.charges if not c.sighting.is_mps_server]
    left = sum(charge.mib for charge in charges)
    for charge in sorted(charges, key=lambda c: (c.sighting.process not in sent, -c.mib)):
        if left <= excess.limit.mib:
            return
        left -= charge.mib
        yield charge


_Topic = tuple[Subject, str, str]
"""Pod, container name and device: the same after a restart of the container."""


class PodNotices:
    """One Event for each pod. It stands for a while after its cause, so that a container that
    keeps crossing its allowance, or keeps being restarted, meets the EventRecorder's back-off."""

    def __init__(self, reason: str) -> None:
        self._reason = reason
        self._texts: dict[_Topic, tuple[str, float]] = {}
        self._signals: dict[_Topic, Counter[Signals]] = {}

    def note_excess(self, excess: Excess, now: float) -> None:
        self._texts[_topic(excess.account)] = _sentences(_exceeded(excess)), now

    def note_signal(self, excess: Excess, signal: Signals, now: float) -> None:
        signals = self._signals.setdefault(_topic(excess.account), Counter())
        signals[signal] += 1
        self._texts[_topic(excess.account)] = _killed(excess, signals), now

    def note_failure(self, excess: Excess, error: OSError, now: float) -> None:
        cause = "that needs Linux 5.3" if error.errno == errno.ENOSYS else error.strerror
        failure = f"Its processes cannot be ended: {cause}."
        self._texts[_topic(excess.account)] = _sentences([_figures(excess), failure]), now

    def notices(self, now: float) -> list[Notice]:
        self._texts = {t: v for t, v in self._texts.items() if now - v[1] < LINGER_SECONDS}
        self._signals = {t: count for t, count in self._signals.items() if t in self._texts}
        by_pod: dict[Subject, list[str]] = {}
        for (pod, _, _), (text, _) in self._texts.items():
            by_pod.setdefault(pod, []).append(text)
        return [
            Notice(pod, self._reason, _sentences(texts), refreshed=False)
            for pod, texts in by_pod.items()
        ]


def _topic(account: Account) -> _Topic:
    return account.container.pod, account.container.name, account.device.uuid


def _sentences(texts: Iterable[str]) -> str:
    return " ".join(filter(None, texts))


def _figures(excess: Excess) -> str:
    """The peak, because the present figure would change the message at every reading."""
    place = excess.account.device.place
    device = f"GPU {place.gpu}" if place.instance == WHOLE else place
    return (
        f"Container {excess.account.container.name} used up to {excess.peak_mib} MiB of {device}, "
        f"where its allowance is {excess.limit.mib} MiB."
    )


def _exceeded(excess: Excess) -> Iterable[str]:
    rule = excess.limit.rule
    yield _figures(excess)
    yield excess.limit.remark
    if rule and excess.limit.kills:
        yield f"SharingPolicy {rule.policy} ends processes after {rule.grace_period_seconds} s."
        if any(charge.sighting.is_mps_server for charge in excess.account.charges):
            yield "An MPS server's memory is exempt, since it may be other containers'."
    elif rule:
        yield f"SharingPolicy {rule.policy} reports this, and does not enforce it."


def _killed(excess: Excess, signals: Counter[Signals]) -> str:
    sent = " and ".join(counted(count, signal.name) for signal, count in signals.items())
    return _sentences(
        [_figures(excess), excess.limit.remark, f"Sent {sent} to its largest processes."]
    )
