"""Counts the nodes by why each has no place for a demand, without judging each one.

A backlog has thousands of different demands. So nodes are sorted into classes that give
every such demand the same reason, and one node of each class is judged for all.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from reslice.model.hardware import Gpu
from reslice.model.profiles import is_slice
from reslice.model.reasons import Reason
from reslice.model.requests import ANY_GPU, MemoryRequest
from reslice.planning.bitsets import NodeMask
from reslice.planning.demand import Demand, demand_for
from reslice.planning.explain.by_memory import misfit
from reslice.planning.explain.claims import misfit_of_claims
from reslice.planning.explain.gpus_and_shares import lack_of_kind, lack_of_shares, shortage
from reslice.planning.explain.slices import Finding, Room, clear_placements
from reslice.planning.gpus.gpuinfo import IMPOSSIBLE, GpuInfo, obstruction
from reslice.planning.index import NodeIndex
from reslice.planning.memo import Memo
from reslice.planning.nodes.choices import PASSING_LOCKS, emptied_gpu
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.ownership import UNMANAGED
from reslice.planning.scoring import cost_of_demand
from reslice.planning.sharing.grants import devices_on_offer, gpu_models, suits
from reslice.planning.sharing.pools import NO_SHARES

_FOR_NOW = (Reason.FULL, Reason.FRAGMENTED)


class Cause(NamedTuple):
    reason: Reason
    blockers: int
    has_devices: bool
    """The node has such devices at all, so that the scheduler's filters come into it."""


class _Causes(dict[Cause, int]):
    """The nodes by cause."""

    def add(self, cause: Cause, nodes: NodeMask) -> None:
        if nodes:
            self[cause] = self.get(cause, 0) | nodes

    def add_each(self, nodes: Iterable[NodeInfo], demand: Demand) -> None:
        for node in nodes:
            self.add(node.recall(_cause, demand), 1 << node.position)


class Tally:
    def __init__(self, nodes: NodeIndex) -> None:
        self._nodes = nodes
        self._rooms = Memo[int, Room](lambda position: Room(nodes.at(position)))
        self._classes = Memo(self._classes_for)
        self.nodes_by_cause = Memo(self._nodes_by_cause)

    def finding(self, position: int, demand: Demand, request: MemoryRequest | None) -> Finding:
        """`request` is the pod's own, whose numbers the words give."""
        lack = lack_of_kind(self._nodes.at(position), demand.wanted)
        return lack or _finding(self._rooms[position], demand, demand.memory_request and request)

    def _nodes_by_cause(self, demand: Demand) -> Mapping[Cause, int]:
        request, is_slices = demand.memory_request, all(map(is_slice, demand.wanted))
        if demand.selection:
            return dict(self._nodes.by(_cause, demand))
        if is_slices and not request:
            return self._for_slices(demand)
        if not request or (request.gpus is ANY_GPU and len(request.containers) == 1):
            if is_slices and request:
                return self._for_slices_by_memory(demand, request)
            if len(demand.wanted) == 1:
                return self._for_gpus_or_shares(demand)
        return dict(self._nodes.by(_cause, demand))

    def _for_slices_by_memory(self, demand: Demand, request: MemoryRequest) -> Mapping[Cause, int]:
        """Where all GPUs suit the request, the cause is that of a plain one."""
        plain = self.nodes_by_cause[demand_for(demand.wanted)]
        causes = _Causes()
        for (models, kinds), group in self._nodes.by(_models_and_kinds).items():
            suited = {suits(request, gpu, NO_SHARES) for gpu in models}
            if len(suited) > 1 or not kinds.isdisjoint(demand.wanted):
                causes.add_each(self._nodes.among(group), demand)
                continue
            for cause, nodes in plain.items():
                if nodes := nodes & group:
                    sample = self._nodes.at(nodes.bit_length() - 1)
                    causes.add(cause if all(suited) else _cause(sample, demand), nodes)
        return causes

    def _for_gpus_or_shares(self, demand: Demand) -> Mapping[Cause, int]:
        ((kind, count),) = demand.wanted.items()
        causes = _Causes()
        for traits, nodes in self._nodes.by(_traits_for_kind, kind).items():
            sample = self._nodes.at(nodes.bit_length() - 1)
            is_shared = kind in sample.pool.kinds
            if traits is None or (demand.memory_request and not (is_shared and traits.devices)):
                causes.add_each(self._nodes.among(nodes), demand)
                continue
            if is_shared:  # Some of the class may have room, and be ruled out by a filter.
                members = self._nodes.among(nodes)
                sample = next(
                    (n for n in members if cost_of_demand(n, demand) == IMPOSSIBLE), sample
                )
            cause = _cause(sample, demand)
            if is_shared and not demand.memory_request and cause.reason in _FOR_NOW:
                for free, alike in self._nodes.by(_free_shares, kind).items():
                    causes.add(Cause(*lack_of_shares(count, free), True), alike & nodes)
            else:
                causes.add(cause, nodes)
        return causes

    def _for_slices(self, demand: Demand) -> Mapping[Cause, int]:
        classes, others = self._classes[tuple(demand.wanted)]
        causes = _Causes()
        for room, nodes in classes:
            causes.add(_cause(room.node, demand, room), nodes)
        causes.add_each(self._nodes.among(others), demand)
        return causes

    def _classes_for(self, profiles: tuple[str, ...]) -> tuple[list[tuple[Room, int]], int]:
        """Returns each class with one of its nodes, and the nodes that have to be judged alone."""
        by_traits = dict(self._nodes.by(_traits))
        alone = by_traits.pop(None, 0)
        # Lifting a hold, a debt or the table can help only where each profile then has room.
        liftable = sum(
            nodes for traits, nodes in by_traits.items() if traits and traits.is_liftable
        )
        classes = list(by_traits.values())
        for profile in profiles:
            groups = self._nodes.by(_prospects, profile)
            alone |= groups.get(None, 0)
            liftable &= sum(nodes for it, nodes in groups.items() if it and it.has_room_if_lifted)
            classes = [both for a in classes for b in groups.values() if (both := a & b)]
        alone |= liftable
        rest = [nodes & ~alone for nodes in classes if nodes & ~alone]
        return [(self._rooms[nodes.bit_length() - 1], nodes) for nodes in rest], alone


def _finding(room: Room, demand: Demand, request: MemoryRequest | None) -> Finding:
    if demand.selection:
        return misfit_of_claims(room, demand, demand.selection)
    return misfit(room, demand, request) if request else shortage(room, demand)


def _cause(node: NodeInfo, demand: Demand, room: Room | None = None) -> Cause:
    lack = lack_of_kind(node, demand.wanted)
    finding = lack or _finding(room or Room(node), demand, demand.memory_request)
    return Cause(finding.reason, finding.blockers, lack is None)


class _Traits(NamedTuple):
    is_liftable: bool
    rest: Hashable


def _traits(node: NodeInfo) -> _Traits | None:
    """Returns all that `slices.py` reads of a node whatever the profile, or None if it is odd."""
    observed, room, gpus = node.observed, Room(node), node.observed.node.status.gpus
    if len(set(room.kinds)) > 1 or any(g.traits.lock in PASSING_LOCKS for g in node.gpus.values()):
        return None
    switched_off = observed.switched_off
    return _Traits(
        room.holds or bool(node.debt) or room.unrestricted is not room.open,
        (
            observed.profiles,
            bool(gpus),
            any(gpu.grid for gpu in gpus),
            observed.policy is UNMANAGED,
            bool(observed.outage),
            observed.has_table,
            bool(observed.gpu_problems),
            tuple([gpu.rules for gpu in switched_off.values()]),
            bool(switched_off) and observed.needing_reboot.issuperset(switched_off),
            room.kinds,
            room.free,
        ),
    )


class _Prospects(NamedTuple):
    has_room_if_lifted: bool
    fewest_blockers: tuple[int, int]
    usable: int
    """The clear placements that can be used together. It counts only if some are forbidden."""
    forbidden: int
    """Those that are clear too, but that a limit of the hardware forbids."""


_NO_PROSPECTS = _Prospects(False, (IMPOSSIBLE, 0), 0, 0)


def _prospects(node: NodeInfo, profile: str) -> _Prospects | None:
    """Returns all that `slices.py` reads of a node for one profile, or None if that is shared."""
    pool = node.pool
    if pool.kinds and (
        profile in pool.kinds or any(profile in it for it in pool.when_idle.values())
    ):
        return None
    if profile not in node.observed.profiles:
        return _NO_PROSPECTS
    each = [_gpu_prospects(gpu, profile) for gpu in node.gpus.values()]
    has_room, blockers, usable, forbidden = zip(_NO_PROSPECTS, *each, strict=True)
    return _Prospects(any(has_room), min(blockers), any(forbidden) and sum(usable), sum(forbidden))


@lru_cache(maxsize=1 << 15)
def _gpu_prospects(gpu: GpuInfo, profile: str) -> _Prospects:
    opened = gpu.but(held=0)
    lifted = opened.but(rules=gpu.rules.without_table)
    has_room = bool(opened.options[profile] or lifted.options[profile])
    if not gpu.carvable:
        return _NO_PROSPECTS._replace(has_room_if_lifted=has_room)
    usable, flaws = clear_placements(profile)(opened)
    return _Prospects(has_room, obstruction(profile)(opened), usable, len(flaws))


def _models_and_kinds(node: NodeInfo) -> tuple[frozenset[Gpu], frozenset[str]]:
    return gpu_models([node.observed.node]), node.pool.kinds


class _KindTraits(NamedTuple):
    devices: frozenset[Hashable]
    """The sizes of the shared devices on offer, each with its number."""
    rest: Hashable


def _traits_for_kind(node: NodeInfo, kind: str) -> _KindTraits | None:
    """Returns what decides why a node has no whole GPU or share, or None if it is odd.

    How much of a busy GPU is taken is left out, or no two nodes would be alike.
    """
    observed, pool = node.observed, node.pool
    is_held = any(gpu.held for gpu in node.gpus.values())
    if observed.outage or observed.needing_reboot or node.debt or is_held:
        return None
    places = devices_on_offer(node.gpus, pool, kind) if kind in pool.kinds else []
    devices = [pool.device(place) for place in places]
    gpus = Counter(
        (
            bool(gpu.taken),
            emptied_gpu(gpu) if gpu.taken else gpu,
            *pool.when_idle.get(i, {}).items(),
        )
        for i, gpu in node.gpus.items()
    )
    # Whether another MIG mode on a free GPU would help depends on what the others can add.
    has_free_gpu = not all(gpu.taken for gpu in node.gpus.values())
    return _KindTraits(
        frozenset(Counter((d.size, d.by_memory, d.share_mib) for d in devices).items()),
        (
            frozenset(gpus.items()),
            pool.kinds,
            tuple(sorted(device.free for device in devices)) if has_free_gpu else (),
            tuple([gpu.grid is None for gpu in observed.node.status.gpus]),
            bool(observed.lost_gpus),
            observed.policy is UNMANAGED,
        ),
    )


def _free_shares(node: NodeInfo, kind: str) -> int:
    return sum(node.pool.device(p).free for p in devices_on_offer(node.gpus, node.pool, kind))
