"""Keeps a scheduler from binding a pod to a device that is gone, or that another is handing out.

The placeholder asks only the default scheduler. Another may have chosen this node already, and
bind minutes later. Its pod is unbound until then, so the agent names all such pods on the Node,
and the admission policy `reslice-late-binds` refuses to bind them there. Their scheduler then
decides again. Nothing here depends on an answer from it, since it may not exist.
"""

import asyncio
import itertools
import logging
import math
import re
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from reslice.agent.cluster import Cluster, UnboundPod, View
from reslice.agent.state.offers import Offer
from reslice.kube.api import ApiError
from reslice.kube.timing import Retry
from reslice.model.backoff import Backoff
from reslice.model.names import GROUP, SCHEDULER_NAMES
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.reservations import Reservation

REFUSED_BINDS = f"{GROUP}/refused-binds"
"""The Node's annotation, and the label by which the admission policy finds that Node."""
MAX_CHARACTERS = 16 * 1024
POLICY_SECONDS = 0.25
"""For the API servers to see the annotation, and to store the binds that they admitted before."""
LATE_SECONDS = 30
"""For how long pods that compete for the devices left are refused, unless a bind shows sooner."""
LONGEST_SECONDS = 600
"""kube-scheduler waits no longer for a volume."""
STOP_SECONDS = 15
"""Outlasts the end of a stop. Should the agent fail to end these refusals, they soon lapse."""
REVIEWS = Backoff(first=0.5, cap=30)
YUNIKORN = "yunikorn"
"""It takes over the placeholders too, and may never retry a bind that was refused."""

Refusals = Mapping[str, int]
"""By a pod's namespace and name: the Unix time at which its refusal lapses."""

_log = logging.getLogger(__name__)


class Supply(NamedTuple):
    """What the node has for unbound pods."""

    room: Mapping[str, int]
    reserved: Mapping[str, frozenset[str]]
    """By pod: the resources of the devices that are on offer, and reserved for it."""
    expected: frozenset[str] = frozenset()
    """Those of them that have yet to be made. No nomination keeps any scheduler off theirs."""

    def reserved_for(self, resources: Iterable[str]) -> set[str]:
        return {key for key, kinds in self.reserved.items() if not kinds.isdisjoint(resources)}


def refusals_of(node: Node) -> Refusals:
    entries = re.findall(r"([^,@]+)@(\d{1,12})", node.annotations.get(REFUSED_BINDS, ""))
    return {key: int(until) for key, until in entries}


def room_beside(pods: Collection[Pod], counts: Mapping[str, int]) -> dict[str, int]:
    """What the node's pods leave of these counts. It is negative where too many are bound."""
    return {r: n - sum(pod.requests.get(r, 0) for pod in pods) for r, n in counts.items()}


def on_offer_for(view: View, offers: Iterable[Offer], now: float) -> list[Reservation]:
    """Returns the reservations of unbound pods whose devices are all on offer."""
    places, bound = {it.place for it in offers if it.healthy}, {pod.uid for pod in view.pods}
    standing = (it for it in view.node.spec.reservations if not it.is_hold and it.until > now)
    return [it for it in standing if it.uid not in bound and places.issuperset(it.slices)]


def supply_of(
    view: View, counts: Mapping[str, int], offers: Collection[Offer], now: float
) -> Supply:
    resources = {offer.place: offer.resource for offer in offers if offer.healthy}
    standing = on_offer_for(view, offers, now)
    reserved = {it.pod: frozenset(resources[place] for place in it.slices) for it in standing}
    expected = frozenset(it.pod for it in standing if it.is_expected)
    return Supply(room_beside(view.pods, counts), reserved, expected)


def rivals(unbound: Collection[UnboundPod], supply: Supply) -> list[UnboundPod]:
    """Pods that their scheduler could bind for a reserved device, just as another binds its pod.

    A pod that has a reservation and is not among `unbound` is the default scheduler's.
    """
    schedulers = {e.pod.key: e.scheduler for e in unbound if e.scheduler not in SCHEDULER_NAMES}
    return [
        each
        for each in unbound
        if each.pod.key not in supply.reserved and not each.pod.has_our_gate
        if any(
            key in supply.expected or schedulers.get(key) != schedulers.get(each.pod.key)
            for key in supply.reserved_for(each.pod.requests)
        )
    ]


def still_refused(
    node: str, refusals: Refusals, unbound: Iterable[UnboundPod], supply: Supply, now: float
) -> Refusals:
    """A pod is let through once it fits, and cannot be one of several that count on one device."""
    others = {each.pod.key: each for each in unbound}
    standing = {key: until for key, until in refusals.items() if 0 < until - now <= LONGEST_SECONDS}
    asked: Counter[str] = Counter()
    for key in standing.keys() & others:
        asked.update(others[key].pod.requests)

    def may_bind(key: str, until: int) -> bool:
        if key not in others:  # It is gone, or else the default scheduler's, and a rival.
            is_over = not supply.expected and others.keys().isdisjoint(supply.reserved)
            return is_over or key in supply.reserved
        requests, is_reserved = others[key].pod.requests, key in supply.reserved
        if not is_reserved and supply.reserved_for(requests):
            return False
        # A scheduler that quotes this very refusal has dropped what it decided before.
        has_heard = f"({node}: {key}@{until})" in others[key].verdict
        is_old = until - now <= LONGEST_SECONDS - LATE_SECONDS
        needs = requests if is_reserved or has_heard or is_old else asked
        return all(needs[r] <= supply.room[r] for r in requests if r in supply.room)

    return {key: until for key, until in standing.items() if not may_bind(key, until)}


def _may_bind_late(each: UnboundPod) -> bool:
    return each.scheduler not in SCHEDULER_NAMES and not each.pod.has_our_gate


def _likeliest_first(pods: Iterable[UnboundPod]) -> list[UnboundPod]:
    return sorted(pods, key=lambda e: (e.pod.unschedulable, -e.pod.priority, e.pod.created))


def _asking(pods: Iterable[UnboundPod], resources: Collection[str]) -> list[UnboundPod]:
    return _likeliest_first(e for e in pods if not e.pod.requests.keys().isdisjoint(resources))


def _encoded(refusals: Refusals) -> str | None:
    """Leaves out the last, if they are too many."""
    entries = [f"{key}@{until}" for key, until in refusals.items()]
    ends = itertools.accumulate(len(entry) + 1 for entry in entries)
    kept = (entry for entry, end in zip(entries, ends, strict=True) if end <= MAX_CHARACTERS)
    return ",".join(sorted(kept)) or None


class OtherSchedulers:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._written_at = -math.inf
        self._reviews = Retry(REVIEWS)
        self._reviewed: Supply | None = None
        """None while no bind is refused."""
        self._meanwhile: set[str] = set()
        """The pods that only `refuse_all` refuses."""

    @property
    def next_review_seconds(self) -> float:
        return math.inf if self._reviewed is None else self._reviews.seconds_left

    async def pods_asking(self, resources: Collection[str]) -> list[UnboundPod]:
        """Those that may be on their way to such devices. A gated pod cannot be."""
        return list(filter(_may_bind_late, _asking(await self._unbound(), resources)))

    async def refuse(self, pods: Sequence[UnboundPod]) -> None:
        """Once it returns, each of them is bound already, or will not be bound to this node."""
        if pods:
            node, now = (await self._cluster.view()).node, int(time.time())
            new = {
                each.pod.key: now + (LONGEST_SECONDS if _may_bind_late(each) else STOP_SECONDS)
                for each in pods
            }
            await self._write(node, {**new, **refusals_of(node), **new})
            self._reviews.reset()
            await asyncio.sleep(max(self._written_at + POLICY_SECONDS - time.monotonic(), 0))

    async def refuse_all(self, resources: Collection[str]) -> None:
        """Refuses every pod that waits for these, also the default scheduler's and gated ones."""
        asking = _asking(await self._cluster.unbound_pods(but=[YUNIKORN]), resources)
        standing = refusals_of((await self._cluster.view()).node)
        if new := [each for each in asking if each.pod.key not in standing]:
            self._meanwhile.update(each.pod.key for each in new if not _may_bind_late(each))
            # These go first, in case there is no room for all.
            await self.refuse([*filter(_may_bind_late, asking), *new])

    async def admit_again(self) -> None:
        """Undoes `refuse_all`, but for the pods that may bind late."""
        node = (await self._cluster.view()).node
        left = {
            key: until for key, until in refusals_of(node).items() if key not in self._meanwhile
        }
        await self._write(node, left)

    async def review(
        self, node: Node, counts: Mapping[str, int], offers: Collection[Offer]
    ) -> None:
        """Ends the refusals that are no longer needed, a crash's too, and refuses rivals.

        Call it before `counts` go on the Node: a higher one wakes every scheduler at once.
        """
        is_rising = any(count > node.allocatable.get(r, 0) for r, count in counts.items())
        is_contested = is_rising and any(each.contested for each in node.spec.reservations)
        if not (is_contested or REFUSED_BINDS in node.labels or REFUSED_BINDS in node.annotations):
            self._reviewed = None
            return
        view = await self._cluster.view()
        supply = supply_of(view, counts, offers, time.time())
        if is_contested or supply != self._reviewed:
            self._reviews.reset()
        if self._reviews.seconds_left:
            return
        try:
            await self._revise(view.node, supply, is_contested)
        except ApiError as error:  # This must not keep a new count from the Node.
            _log.warning("Cannot review the binds that are refused: %s", error)
        self._reviewed = supply
        self._reviews.fail()

    async def _revise(self, node: Node, supply: Supply, is_contested: bool) -> None:
        waiting = others = await self._unbound()
        refusals = dict(refusals_of(node))
        if is_contested:
            if supply.expected or any(each.pod.key in supply.reserved for each in others):
                waiting = await self._cluster.unbound_pods(but=[YUNIKORN])
            until = max((r.until for r in node.spec.reservations if r.contested), default=0)
            for key in (each.pod.key for each in _likeliest_first(rivals(waiting, supply))):
                refusals[key] = max(refusals.get(key, 0), until)
        await self._write(node, still_refused(node.name, refusals, others, supply, time.time()))

    async def _unbound(self) -> list[UnboundPod]:
        return await self._cluster.unbound_pods(but=[*SCHEDULER_NAMES, YUNIKORN])

    async def _write(self, node: Node, refusals: Refusals) -> None:
        text = _encoded(refusals)
        label = text and "true"
        if (text, label) != (node.annotations.get(REFUSED_BINDS), node.labels.get(REFUSED_BINDS)):
            await self._cluster.set_metadata({REFUSED_BINDS: label}, {REFUSED_BINDS: text})
            self._written_at = time.monotonic()
