"""A managed node as far as a plan has filled it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from reslice.model.dra.selections import Selection
from reslice.model.layouts import Slice
from reslice.model.placer import ShareGrant
from reslice.model.pods import Restriction
from reslice.model.requests import MemoryRequest
from reslice.model.reservations import Cooldown, Phase, Reservation
from reslice.planning.bitsets import NodeMask
from reslice.planning.decisions import Hold, Placement
from reslice.planning.gpus.fitting import taking
from reslice.planning.gpus.gpuinfo import Gpus
from reslice.planning.nodes.dra import groups_for, takes
from reslice.planning.nodes.observed import Observed
from reslice.planning.sharing.grants import suitable_gpus
from reslice.planning.sharing.pools import SharePool

_T = TypeVar("_T")


class NodeInfo(NamedTuple):
    """Each step of a plan makes a new one, so a trial is undone by dropping its result."""

    name: str
    position: int
    """Its bit in a set of nodes."""
    observed: Observed
    gpus: Gpus
    pool: SharePool
    debt: Mapping[str, int]
    reservations: tuple[Reservation, ...] = ()
    """For its spec. A stored reservation ends unless each plan makes it again."""
    cooldowns: tuple[Cooldown, ...] = ()
    """For its spec too. Those of MIG modes are not among them: they follow from `gpus`."""
    placements: tuple[Placement, ...] = ()
    undrained: frozenset[Slice] = frozenset()
    """Instances in held space that need not drain, since only gated pods want their profile."""

    @staticmethod
    def of(observed: Observed, position: int) -> "NodeInfo":
        name = observed.node.name
        return NodeInfo(name, position, observed, observed.gpus, observed.pool, observed.debt)

    def recall(self, compute: Callable[..., _T], *arguments: Hashable) -> _T:
        """Returns `compute(self, *arguments)`, from an earlier plan that had the node like this."""
        observed = self.observed
        if self.placements:  # It is about to change, so the answer would never be asked for again.
            return compute(self, *arguments)
        key: Hashable = compute, arguments
        if self.gpus is not observed.gpus or self.reservations or self.cooldowns:
            planned = self.reservations, self.cooldowns, self.undrained, self.pool, *self.debt
            key = key, tuple(self.gpus.items()), planned
        return observed.remember(key, compute, self, *arguments)

    def is_in(self, nodes: NodeMask) -> bool:
        return bool(nodes >> self.position & 1)

    def assume(self, slices: Sequence[Slice], grants: Sequence[ShareGrant] = ()) -> "NodeInfo":
        """Returns the node with these devices taken. They include the spares that it needs."""
        debt, pool = self.debt, self.pool
        if debt:
            paid = {pool.device(piece).kind for piece in slices}
            debt = {kind: count for kind, count in debt.items() if kind not in paid}
        pool = pool.with_grants(grants) if grants else pool
        return self._replace(gpus=taking(self.gpus, slices), pool=pool, debt=debt)

    def with_hold(self, hold: Hold) -> "NodeInfo":
        """A hold that is renewed gives the very same node, which no grouping judges again."""
        phase, pod = Phase.EVICTING if hold.victims else Phase.HELD, hold.pod
        stored = Reservation(pod.key, pod.uid, hold.slices, hold.until, phase, False, hold.victims)
        return self.recall(_with_hold, stored, tuple(hold.slots.items()), self.position)

    def without_hold(self, hold: Hold) -> "NodeInfo":
        gpus = dict(self.gpus)
        for index, slots in hold.slots.items():
            gpus[index] = gpus[index].but(held=gpus[index].held & ~slots)
        others = tuple([r for r in self.reservations if r.uid != hold.pod.uid])
        return self._replace(gpus=gpus, reservations=others)

    def gpus_for(self, restriction: Restriction | None) -> Gpus:
        """Returns the GPUs that it allows. Of several sets that it does, the emptiest."""
        if restriction is None:
            return self.gpus
        return max(self.gpu_groups(restriction), key=_free_compute, default={})

    def gpu_groups(self, restriction: Restriction | None) -> list[Gpus]:
        """Returns each set of GPUs over which a pod's devices may lie."""
        node = self.observed.node
        if not isinstance(restriction, Selection):
            return [suitable_gpus(restriction, node, self.pool, self.gpus)]
        if not takes(node, restriction):
            return []
        return (
            groups_for(node, self.gpus, restriction.as_one_part)
            if restriction.parts
            else [self.gpus]
        )

    def restricts(self, request: MemoryRequest | None) -> bool:
        """Whether some GPUs here will not do for the request, which the scheduler cannot know."""
        return len(self.gpus_for(request)) < len(self.gpus)

    def with_spares(self, wanted: Mapping[str, int]) -> Mapping[str, int]:
        """Returns what must be idle here before the scheduler sees room for `wanted`."""
        if not self.debt:
            return wanted
        return {profile: count + self.debt.get(profile, 0) for profile, count in wanted.items()}


def _free_compute(gpus: Gpus) -> int:
    return sum([gpu.free_compute for gpu in gpus.values()])


def _with_hold(
    node: NodeInfo, stored: Reservation, slots: tuple[tuple[int, int], ...], position: int
) -> NodeInfo:
    gpus = dict(node.gpus)
    for index, held in slots:
        gpus[index] = gpus[index].but(held=gpus[index].held | held)
    return node._replace(position=position, gpus=gpus, reservations=(*node.reservations, stored))
