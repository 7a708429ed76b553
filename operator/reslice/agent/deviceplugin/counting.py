"""Finds out how many of the node's devices a scheduler has seen, where a gated pod depends on it.

A scheduler has one watch for Nodes and one for pods. After a stall or an outage it can see a gate
open before it sees the higher count, and then preempts for a pod whose slice exists. So it is sent
a probe for all that is free. If that lacks nothing but `NO_DEVICE`, it has seen the count.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from reslice.agent.cluster import View
from reslice.agent.deviceplugin.other_schedulers import on_offer_for, room_beside
from reslice.agent.deviceplugin.placeholder import MOST_SCHEDULERS, Placeholders, lacks
from reslice.agent.state.offers import Offer
from reslice.kube.api import ApiError
from reslice.kube.timing import Retry
from reslice.model.annotations import Counted
from reslice.model.backoff import Backoff

ANSWER_SECONDS = 0.2
"""A pass waits so long, so that one report has both a new slice and the answer."""
POLL_SECONDS = 0.02
ASKING = Backoff(first=0.02, cap=2)
"""A scheduler need not try a probe again that can never fit, so each lack takes a new one."""

_log = logging.getLogger(__name__)


class _Probe(NamedTuple):
    name: str
    offered: Mapping[str, int]
    """The counts that it proves."""


@dataclass(slots=True)
class _Scheduler:
    seen: Counter[str] = field(default_factory=Counter)
    probe: _Probe | None = None
    retry: Retry = field(default_factory=lambda: Retry(ASKING))

    def note_seen(self, counts: Mapping[str, int]) -> None:
        self.seen |= Counter(counts)
        self.retry.reset()


class SchedulerCounts:
    def __init__(self, placeholders: Placeholders) -> None:
        self._placeholders = placeholders
        self._schedulers: dict[str, _Scheduler] = {}
        self.is_asking = False

    @property
    def probes(self) -> list[str]:
        """The names of those that have yet to be answered."""
        return [it.probe.name for it in self._schedulers.values() if it.probe]

    async def confirm(self, view: View, offers: Collection[Offer]) -> Counted:
        """Returns what the schedulers have seen. Call it once the Node has the counts."""
        offered = Counter[str]()
        for offer in offers:
            offered[offer.resource] += offer.shape.size * offer.healthy
        due = _due(view, offers)
        self._make_room_for(due)
        # A count that has been lower may still be so for the scheduler.
        least = offered & Counter(view.node.allocatable)
        for name, scheduler in self._schedulers.items():
            scheduler.seen &= least
            probe = scheduler.probe
            if name not in due or (probe and any(offered[r] < n for r, n in probe.offered.items())):
                scheduler.probe = None

        def unseen(name: str) -> dict[str, int]:
            seen = self._schedulers[name].seen
            return {r: offered[r] for r in due[name] if offered[r] > seen[r]}

        try:
            asked = [await self._ask(name, unseen(name), view) for name in due]
            await self._await_answers(ANSWER_SECONDS if any(asked) else 0)
        except ApiError as error:  # This must not keep the node's report from the planner.
            _log.warning("Cannot ask a scheduler what it counts: %s", error)
        self.is_asking = any(map(unseen, due))
        return {name: dict(it.seen) for name, it in sorted(self._schedulers.items()) if it.seen}

    def _make_room_for(self, due: Collection[str]) -> None:
        """What the others have seen is kept if possible, since it spares their next pod a wait."""
        names = [*due, *(name for name in self._schedulers if name not in due)][:MOST_SCHEDULERS]
        self._schedulers = {name: self._schedulers.get(name) or _Scheduler() for name in names}

    async def _ask(self, name: str, unseen: Mapping[str, int], view: View) -> bool:
        scheduler = self._schedulers[name]
        room = {r: n for r, n in room_beside(view.pods, unseen).items() if n > 0}
        if not room or scheduler.probe or scheduler.retry.seconds_left:
            return False
        scheduler.retry.fail()
        offered = {resource: unseen[resource] for resource in room}
        if created := await self._placeholders.create_probe(room, name):
            scheduler.probe = _Probe(created, offered)
        else:
            scheduler.note_seen(offered)  # A quota that refuses probes must keep no gate shut.
        return bool(created)

    async def _await_answers(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.probes:
            verdicts = await self._placeholders.verdicts()
            for scheduler in self._schedulers.values():
                if (probe := scheduler.probe) and (verdict := verdicts.get(probe.name)) != "":
                    scheduler.probe = None
                    if verdict and not lacks(verdict, probe.offered):
                        scheduler.note_seen(probe.offered)
            if not self.probes or time.monotonic() >= deadline:
                return
            await asyncio.sleep(POLL_SECONDS)


def _due(view: View, offers: Collection[Offer]) -> Mapping[str, set[str]]:
    """Returns, by scheduler, the resources of the reserved devices about which to ask it."""
    resources = {offer.place: offer.resource for offer in offers if offer.healthy}
    due: dict[str, set[str]] = {}
    for it in on_offer_for(view, offers, time.time()):
        if it.scheduler and (it.scheduler in due or len(due) < MOST_SCHEDULERS):
            due.setdefault(it.scheduler, set()).update(resources[place] for place in it.slices)
    return due
