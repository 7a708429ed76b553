"""Which containers exceed their allowance, and which of their processes must end."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from signal import Signals
from typing import NamedTuple

from reslice.agent.metering.accounts import Account, Charge
from reslice.agent.metering.containers import Container, Limit
from reslice.agent.metering.processes import Process

TERMINATION_SECONDS = 10
"""From SIGTERM to SIGKILL."""
GAP_SECONDS = 30
"""Across a longer time without a reading, nobody knows that an excess was continuous."""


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
