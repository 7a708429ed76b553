"""Finds out whether a scheduler counts the devices that are reserved for a gated pod.

A scheduler has one watch for Nodes and one for pods. After a stall or an outage it can see a gate
open before it sees the higher count, and then preempts for a pod whose slice exists. So the planner
opens such a gate only once that scheduler has refused a probe for nothing but `NO_DEVICE`.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from reslice.agent.cluster import View
from reslice.agent.deviceplugin.other_schedulers import on_offer_for, room_beside
from reslice.agent.deviceplugin.placeholder import MOST_SCHEDULERS, Placeholders, lacks
from reslice.agent.state.offers import Offer
from reslice.model.layouts import Slice

ANSWER_SECONDS = 0.2
"""A pass waits so long, so that one report has both a new slice and the answer."""
POLL_SECONDS = 0.02

_Reserved = tuple[str, tuple[Slice, ...]]
"""A pod's UID, and its devices."""


class _Probe(NamedTuple):
    name: str
    counts: Counter[str]
    asked_for: set[_Reserved]


class SchedulerCounts:
    def __init__(self, placeholders: Placeholders) -> None:
        self._placeholders = placeholders
        self._probes: dict[str, _Probe] = {}
        """By scheduler."""
        self._counted: set[_Reserved] = set()
        self.is_asking = False

    @property
    def probes(self) -> list[str]:
        """The names of those that have yet to be answered."""
        return [probe.name for probe in self._probes.values()]

    async def confirm(self, view: View, offers: Collection[Offer]) -> tuple[str, ...]:
        """Returns the UIDs of the pods whose devices their scheduler counts. The Node has them."""
        reserved = on_offer_for(view, offers, time.time())
        due = {(it.uid, it.slices): it.scheduler for it in reserved if it.scheduler}
        self._counted &= due.keys()
        self._probes = {s: it for s, it in self._probes.items() if it.asked_for & due.keys()}
        deadline = time.monotonic()
        for scheduler in dict.fromkeys(s for key, s in due.items() if key not in self._counted):
            if scheduler not in self._probes and len(self._probes) < MOST_SCHEDULERS:
                asked_for = {key for key, its in due.items() if its == scheduler}
                own = {place for _, places in asked_for for place in places}
                every = {place for it in reserved for place in it.slices}
                await self._ask(scheduler, _counts(view, offers, own, every), asked_for)
                deadline = time.monotonic() + ANSWER_SECONDS
        while self._probes:
            await self._hear()
            if not self._probes or time.monotonic() >= deadline:
                break
            await asyncio.sleep(POLL_SECONDS)
        self.is_asking = bool(due.keys() - self._counted)
        return tuple(sorted(uid for uid, _ in self._counted & due.keys()))

    async def _ask(self, scheduler: str, counts: Counter[str], asked_for: set[_Reserved]) -> None:
        if name := await self._placeholders.create_probe(counts, scheduler):
            self._probes[scheduler] = _Probe(name, counts, asked_for)
        else:
            self._counted |= asked_for  # A quota that refuses probes must keep no gate shut.

    async def _hear(self) -> None:
        """A scheduler need not try a probe again that can never fit, so a lack gets a new one."""
        verdicts = await self._placeholders.verdicts()
        for scheduler, (name, counts, asked_for) in list(self._probes.items()):
            if verdict := verdicts.get(name):
                self._counted |= set() if lacks(verdict, counts) else asked_for
            if verdict or name not in verdicts:
                del self._probes[scheduler]


def _counts(
    view: View, offers: Iterable[Offer], own: Collection[Slice], reserved: Collection[Slice]
) -> Counter[str]:
    """Includes other pods' like devices. The scheduler may have seen only theirs so far."""
    healthy = [offer for offer in offers if offer.healthy]
    resources = {offer.resource for offer in healthy if offer.place in own}
    offered, wanted = Counter[str](), Counter[str]()
    for offer in (offer for offer in healthy if offer.resource in resources):
        offered[offer.resource] += offer.shape.size
        wanted[offer.resource] += offer.shape.size * (offer.place in reserved)
    room = room_beside(view.pods, offered)
    return Counter({name: max(min(count, room[name]), 1) for name, count in wanted.items()})
