"""One GPU as far as a plan has filled it, and what each further slice would cost there.

Forty thousand GPUs are in only a few thousand states, so each state exists once and remembers
its answers.
"""

from collections.abc import Callable, Mapping
from enum import IntEnum, auto
from functools import cached_property, lru_cache
from typing import NamedTuple

from reslice.model.hardware import MAX_SLOTS
from reslice.model.layouts import WHOLE, Instance, Layout
from reslice.model.profiles import compute_slices
from reslice.planning.gpus.rules import Rules
from reslice.planning.memo import Memo

# A cost is one integer, with 12 bits for each term. Each term outranks all before it, also in the
# sum over a pod's slices.
LOST_PLACEMENT, MISSING_NEIGHBOUR, STRANDED_COMPUTE, OPENED_GPU = (1 << 12 * n for n in range(4))
CREATED, DESTROYED, SWITCHED, TROUBLED = (1 << 12 * n for n in range(4, 8))
FAILING = TROUBLED << 8
IMPOSSIBLE = TROUBLED << 12

_NOTHING: Layout = frozenset()


def needs_carving(cost: int) -> bool:
    return cost % TROUBLED >= CREATED


def slices_destroyed(cost: int) -> int:
    return cost % SWITCHED // DESTROYED


def modes_switched(cost: int) -> int:
    return cost % TROUBLED // SWITCHED


class Option(NamedTuple):
    cost: int
    instance: Instance


class Clearing(NamedTuple):
    """A placement, and the fewest taken instances that keep a slice out of it."""

    blockers: Layout
    place: Instance


class Failing(NamedTuple):
    """What keeps failing on one GPU."""

    to_create: Layout
    """Instances that could not be created."""
    to_destroy: Layout
    """Idle instances that could not be destroyed."""


NOTHING_FAILING = Failing(_NOTHING, _NOTHING)


class Lock(IntEnum):
    """What keeps a GPU in its MIG mode."""

    NONE = auto()
    SETTLING = auto()
    """It has just been switched."""
    FAILED = auto()
    """A switch has just failed."""
    POLICY = auto()
    REBOOT = auto()


class Traits(NamedTuple):
    lock: Lock = Lock.POLICY
    shared: frozenset[str] = frozenset()
    """Profiles that it offers only in shares."""
    link_rank: int = 0
    """Its rank among the node's free whole GPUs, by their links. The lowest is carved first."""


PLAIN = Traits()


class GpuInfo:
    """Never changed, and made only by `gpu_info`, so that equal states are one object."""

    def __init__(
        self,
        rules: Rules,
        taken: Layout,
        idle: Layout,
        carvable: bool,
        troubled: bool,
        held: int,
        failing: Failing,
        traits: Traits,
    ) -> None:
        self.rules = rules
        self.taken = taken
        """In use, or claimed for a pod or for keepReady."""
        self.idle = idle
        """Existing or on their way, and nobody's."""
        self.carvable = carvable
        self.troubled = troubled
        """It is used only if no other GPU will do: it reports an error, or is being cleared."""
        self.held = held
        """The slots that are held for a pod."""
        self.failing = failing
        self.traits = traits
        self.layout = taken | idle
        self.occupied = rules.masks[WHOLE] if WHOLE in taken else rules.grid.occupied(taken)
        self.free_slots = max(rules.grid.width - self.occupied.bit_count(), 0)
        self.free_compute = rules.compute_left(self.occupied)
        self.used_compute = sum(compute_slices(instance.profile) for instance in taken)
        self.ways = Memo(self._ways)
        """By profile, each way to get one instance, best first."""
        self.options = Memo(self._options) if traits.shared else self.ways
        """The same, for a pod that asks for it unshared."""
        self.taking = Memo(self._taking)
        """By instance, the GPU once that is taken too, less the idle ones in its way."""

    @cached_property
    def clearings(self) -> Mapping[str, list[Clearing]]:
        """By profile, one for each placement, fewest blockers first."""
        return Memo(self._clearings)

    def but(
        self,
        *,
        rules: Rules | None = None,
        taken: Layout | None = None,
        idle: Layout | None = None,
        carvable: bool | None = None,
        troubled: bool | None = None,
        held: int | None = None,
        traits: Traits | None = None,
    ) -> "GpuInfo":
        return gpu_info(
            rules or self.rules,
            self.taken if taken is None else taken,
            self.idle if idle is None else idle,
            self.carvable if carvable is None else carvable,
            self.troubled if troubled is None else troubled,
            self.held if held is None else held,
            self.failing,
            traits or self.traits,
        )

    @cached_property
    def unshared(self) -> "GpuInfo":
        traits = self.traits
        return self.but(traits=traits._replace(shared=frozenset())) if traits.shared else self

    @cached_property
    def unlocked(self) -> "GpuInfo":
        """As it would be if nothing kept it in its mode."""
        traits = self.traits._replace(lock=Lock.NONE)
        return self.but(carvable=self.carvable or WHOLE in self.layout, traits=traits)

    def _options(self, profile: str) -> list[Option]:
        return [] if profile in self.traits.shared else self.ways[profile]

    def _way_to_whole(self) -> list[Option]:
        cost = self.troubled * TROUBLED + OPENED_GPU
        if self.taken or self.held:
            return []
        if WHOLE not in self.idle:
            if self.traits.lock != Lock.NONE:
                return []
            cost += (
                SWITCHED
                + CREATED
                + DESTROYED * len(self.idle)
                + FAILING * bool(self.failing.to_destroy)
            )
        return [Option(cost, WHOLE)]

    def _ways(self, profile: str) -> list[Option]:
        if profile == WHOLE.profile:
            return self._way_to_whole()
        is_whole = WHOLE in self.idle
        if is_whole and self.traits.lock != Lock.NONE:
            return []
        rules, options = self.rules, []
        before, (to_create, to_destroy) = self.occupied | self.held, self.failing
        for instance in rules.placements.get(profile, ()):
            mask = rules.grid.masks[instance]
            if mask & before:
                continue
            cost, is_failing = self.troubled * TROUBLED, instance in to_create
            if instance not in self.idle:
                if not (self.carvable and rules.allows(self.taken | {instance})):
                    continue
                displaced = self.idle and rules.displaced(self.taken, self.idle, instance) - {WHOLE}
                cost += is_whole * (SWITCHED + STRANDED_COMPUTE * self.traits.link_rank)
                cost += (
                    CREATED
                    + DESTROYED * len(displaced)
                    + TROUBLED * (len(to_create) + len(to_destroy))
                )
                is_failing |= not to_destroy.isdisjoint(displaced)
            lost_compute = rules.compute_left(before) - rules.compute_left(before | mask)
            lost_placements = rules.placements_left(before) - rules.placements_left(before | mask)
            cost += (
                FAILING * is_failing
                + OPENED_GPU * (not self.taken)
                + STRANDED_COMPUTE * (lost_compute - compute_slices(profile))
                # A GPU with many pods is the last to empty anyway.
                + MISSING_NEIGHBOUR * (MAX_SLOTS - len(self.taken))
                + LOST_PLACEMENT * lost_placements
            )
            options.append(Option(cost, instance))
        return sorted(options)

    def _taking(self, instance: Instance) -> "GpuInfo":
        idle = self.idle - {instance}
        if instance not in self.idle and idle:
            idle -= self.rules.displaced(self.taken, idle, instance)
        return self.but(taken=self.taken | {instance}, idle=idle)

    def _clearings(self, profile: str) -> list[Clearing]:
        rules, taken = self.rules, self.taken
        if profile == WHOLE.profile:
            return [Clearing(taken, WHOLE)]
        clearings = [
            Clearing(taken & {place} | rules.displaced(_NOTHING, taken - {place}, place), place)
            for place in rules.placements.get(profile, ())
            if rules.allows(frozenset({place}))
        ]
        return sorted(clearings, key=self.extent)

    def extent(self, clearing: Clearing) -> tuple[int, int]:
        """The number of its blockers, and of their slots."""
        masks = self.rules.masks
        return len(clearing.blockers), sum([masks[b] for b in clearing.blockers]).bit_count()


gpu_info = lru_cache(maxsize=1 << 15)(GpuInfo)


# A table per profile, rather than per GPU state, keeps a scan of all nodes in the CPU's cache.
@lru_cache(maxsize=64)
def least_cost(profile: str) -> Callable[[GpuInfo], int]:
    def compute(gpu: GpuInfo) -> int:
        return options[0].cost if (options := gpu.options[profile]) else IMPOSSIBLE

    return Memo(compute).__getitem__


@lru_cache(maxsize=64)
def obstruction(profile: str) -> Callable[[GpuInfo], tuple[int, int]]:
    """The number and the slots of the fewest blockers."""

    def compute(gpu: GpuInfo) -> tuple[int, int]:
        return gpu.extent(found[0]) if (found := gpu.clearings[profile]) else (IMPOSSIBLE, 0)

    return Memo(compute).__getitem__


def empty_gpu(rules: Rules) -> GpuInfo:
    return gpu_info(rules, _NOTHING, _NOTHING, True, False, 0, NOTHING_FAILING, PLAIN)


Gpus = Mapping[int, GpuInfo]
"""A node's usable GPUs, by index."""
