"""What a pod is told about its containers' memory."""

import errno
from collections import Counter
from collections.abc import Iterable
from signal import Signals

from reslice.agent.metering.accounts import Account
from reslice.agent.metering.enforcement import Excess
from reslice.kube.events import REFRESH_SECONDS, Notice, Subject
from reslice.model.layouts import WHOLE
from reslice.model.text import counted

EXCEEDED = "GpuMemoryExceeded"
KILLED = "GpuProcessKilled"
LINGER_SECONDS = REFRESH_SECONDS + 60
"""Outlasts the longest pause between two posts, so that the last figures are not lost."""

_Topic = tuple[Subject, str, str]
"""Pod, container name and device: the same after a restart of the container."""


class Bulletin:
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
