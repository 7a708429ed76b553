"""Turns a request by memory and cores into a resource that some node can serve.

A pod's resources are fixed at admission, so this looks at what nodes could hold when empty.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from reslice.model.constraints import Constraints
from reslice.model.requests import GpuFilter, MemoryRequest
from reslice.planning.bitsets import union
from reslice.planning.filters.nodesets import NodeSets
from reslice.planning.sizing.assumptions import assumed
from reslice.planning.sizing.menus import Listing, Menu, Settings
from reslice.planning.sizing.packing import Devices, cheapest
from reslice.planning.sizing.refusals import ImpossibleError, too_large

_Kind = tuple[Menu, ...]
"""The GPUs of a node, in no particular order."""

UNAVAILABLE = "the nodes that could serve this pod are cordoned or not ready"
TAINTED = "the nodes that could serve this pod have a taint that it does not tolerate"
ASSUMED = "no present node could serve this pod, so it was sized for one that may be added"


class Sized(NamedTuple):
    wish: MemoryRequest
    doubt: str | None
    """Why the pod may wait."""


class Catalogue:
    """The nodes that reslice serves, with equal ones grouped."""

    def __init__(
        self, listings: Sequence[Listing], settings: Settings, models: Sequence[str] = ()
    ) -> None:
        self.settings = settings
        self._listings = listings
        self._models = models
        self._nodes = NodeSets([entry.node for entry in listings])
        by_menus: dict[_Kind, int] = {}
        for position, entry in enumerate(listings):
            by_menus[entry.menus] = by_menus.get(entry.menus, 0) | 1 << position
        self._groups: dict[_Kind, int] = {}
        for menus, nodes in by_menus.items():
            kind = tuple(sorted(menus, key=_order))
            self._groups[kind] = self._groups.get(kind, 0) | nodes

    def size(
        self,
        wish: MemoryRequest,
        devices: Devices,
        constraints: Constraints,
        node: str | None = None,
    ) -> Sized:
        """Raises ImpossibleError."""
        seen: set[_Kind] = set()
        for kinds, doubt in self._circles(wish.gpus, constraints, node):
            untried = {kind: nodes for kind, nodes in kinds.items() if kind not in seen}
            if asks := cheapest(untried, wish.containers, devices):
                return Sized(wish.model_copy(update={"containers": asks}), doubt)
            seen.update(kinds)
        if seen:
            raise ImpossibleError(too_large(seen, wish.containers, devices))
        raise ImpossibleError(self._no_node(constraints, node))

    def _circles(
        self, gpus: GpuFilter, constraints: Constraints, node: str | None
    ) -> Iterator[tuple[Counter[_Kind], str | None]]:
        """Ever more nodes. A taint is no ground for a refusal: Kueue adds tolerations later."""
        allowed = self._allowed(constraints, node)
        objected = union(objection.nodes for objection in self._nodes.objections(constraints))
        yield self._kinds(allowed if node else allowed & ~objected, gpus), None
        if node:
            return
        tainted = self._nodes.repelling(constraints.tolerations)
        yield self._kinds(allowed & ~tainted, gpus), UNAVAILABLE
        yield self._kinds(allowed, gpus), TAINTED
        absent = Catalogue(assumed(self._models, constraints, self.settings), self.settings)
        yield absent._kinds(absent._allowed(constraints, None), gpus), ASSUMED

    def _allowed(self, constraints: Constraints, node: str | None) -> int:
        nodes = self._nodes
        named = nodes.named(node) if node else nodes.all
        selected = nodes.selected(constraints.node_selector)
        return named & selected & nodes.matching(constraints.node_affinity)

    def _kinds(self, nodes: int, gpus: GpuFilter) -> Counter[_Kind]:
        """With how many of `nodes` are of each, counting only the GPUs that the filter allows."""
        by_type = GpuFilter(types=gpus.types, not_types=gpus.not_types)
        found: Counter[_Kind] = Counter()
        named = (self._positions.get(uuid) for uuid in (*gpus.uuids, *gpus.not_uuids))
        for position in {at for at in named if at is not None and nodes >> at & 1}:
            nodes ^= 1 << position
            entry = self._listings[position]
            left = (
                menu
                for uuid, menu in zip(entry.uuids, entry.menus, strict=True)
                if uuid not in gpus.not_uuids and uuid in (gpus.uuids or (uuid,))
            )
            found[tuple(menu for menu in left if by_type.allows(menu.gpu))] += 1
        for kind, members in () if gpus.uuids else self._groups.items():
            if count := (members & nodes).bit_count():
                if gpus.types or gpus.not_types:
                    kind = tuple(menu for menu in kind if by_type.allows(menu.gpu))
                found[kind] += count
        found.pop((), None)
        return found

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {uuid: at for at, entry in enumerate(self._listings) for uuid in entry.uuids}

    def _no_node(self, constraints: Constraints, node: str | None) -> str:
        if self._allowed(constraints, node):
            return "the pod's annotations on GPU types and UUIDs leave no GPU on its nodes"
        if not self._listings:
            return (
                "reslice serves no GPU node, so there is nothing to size the request for; it "
                "needs a node that a PartitionPolicy (not a dry run) or a SharingPolicy selects"
            )
        what = "nodeName" if node else "node selector and affinity"
        count = len(self._listings)
        return f"no GPU node that reslice serves (of {count}) matches the pod's {what}"


def _order(menu: Menu) -> tuple[object, ...]:
    """The same in every process, so that both replicas give the same answer."""
    return menu.gpu.memory_mib, menu.gpu.model, menu.offers, menu.fixed
