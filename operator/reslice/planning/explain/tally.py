"""Counts the nodes by why each has no place for a demand, without judging each one.

A backlog has thousands of different demands for slices. So nodes are sorted into classes that give
every such demand the same reason, and one node of each class is judged for all.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from reslice.model.profiles import is_slice
from reslice.model.reasons import Reason
from reslice.model.requests import MemoryRequest
from reslice.planning.demand import Demand
from reslice.planning.explain.findings import Finding, Room, clear_placements
from reslice.planning.explain.misfits import misfit
from reslice.planning.explain.shortages import lack_of_kind, shortage
from reslice.planning.gpus.gpuinfo import IMPOSSIBLE, obstruction
from reslice.planning.index import NodeIndex
from reslice.planning.memo import Memo
from reslice.planning.nodes.choices import PASSING_LOCKS
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.ownership import UNMANAGED


class Cause(NamedTuple):
    reason: Reason
    blockers: int
    has_devices: bool
    """The node has such devices at all, so that the scheduler's filters come into it."""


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
        if demand.memory_request or not all(map(is_slice, demand.wanted)):
            return dict(self._nodes.by(_cause, demand))
        classes, others = self._classes[tuple(demand.wanted)]
        causes: dict[Cause, int] = {}
        for room, nodes in classes:
            cause = _cause(room.node, demand, room)
            causes[cause] = causes.get(cause, 0) | nodes
        for node in self._nodes.among(others):
            cause = node.recall(_cause, demand)
            causes[cause] = causes.get(cause, 0) | 1 << node.position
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
    return misfit(room, demand, request) if request else shortage(room, demand)


def _cause(node: NodeInfo, demand: Demand, room: Room | None = None) -> Cause:
    lack = lack_of_kind(node, demand.wanted)
    finding = lack or _finding(room or Room(node), demand, demand.memory_request)
    return Cause(finding.reason, finding.blockers, lack is None)


class _Traits(NamedTuple):
    is_liftable: bool
    rest: Hashable


def _traits(node: NodeInfo) -> _Traits | None:
    """Returns all that `findings.py` reads of a node whatever the profile, or None if it is odd."""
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
    clear_placements: tuple[int, int]
    """How many can be used together, and how many more a limit forbids."""


def _prospects(node: NodeInfo, profile: str) -> _Prospects | None:
    """Returns all that `findings.py` reads of a node for one profile, or None if that is shared."""
    pool = node.pool
    if profile in pool.kinds or any(profile in shared for shared in pool.when_idle.values()):
        return None
    room = Room(node)
    tallies = list(map(clear_placements(profile), room.covered.values()))
    forbidden = sum([len(flaws) for _, flaws in tallies])
    return _Prospects(
        any(gpu.options[profile] for gpu in (*room.open.values(), *room.unrestricted.values())),
        min(map(obstruction(profile), room.covered.values()), default=(IMPOSSIBLE, 0)),
        (sum([usable for usable, _ in tallies]) if forbidden else 0, forbidden),
    )
