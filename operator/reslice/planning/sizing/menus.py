"""What each GPU of a node could ever give a pod, whatever runs on it now."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from reslice.model.annotations import Spec, State, Status
from reslice.model.estimates import estimate
from reslice.model.families import family_of
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Grid, Instance, Layout
from reslice.model.nodes import Node
from reslice.model.policies import MigMode, Policy, PolicySpec
from reslice.model.profiles import variant
from reslice.model.shares import Rule, memory_of
from reslice.model.sharing import Sharing
from reslice.model.tables import Geometry, Table
from reslice.planning.gpus.rules import Rules, rules_for
from reslice.planning.nodes.ownership import UNMANAGED, claimants
from reslice.planning.sharing.allotment import allot

_PASSING_TAINTS = (
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "karpenter.sh/",
    "ToBeDeletedByClusterAutoscaler",
)


@dataclass(frozen=True, slots=True)
class Settings:
    policies: tuple[Policy, ...] = ()
    sharing: tuple[Sharing, ...] = ()
    table: Table | None = None


class Offer(NamedTuple):
    """One kind of device."""

    instance: Instance
    resource: str
    usable_mib: int
    replicas: int = 0
    share_mib: int = 0

    @property
    def is_shared(self) -> bool:
        return bool(self.replicas or self.share_mib)

    @property
    def most_mib(self) -> int:
        return self.usable_mib - self.usable_mib % (self.share_mib or 1)


@dataclass(frozen=True, eq=False)
class Menu:
    """Equal GPUs under equal settings share one, so it is compared by identity."""

    gpu: Gpu
    offers: tuple[Offer, ...]
    rules: Rules | None
    """None if it may not be carved."""
    fixed: tuple[str, ...]
    """The profiles that it then has."""

    def holds(self, profiles: tuple[str, ...]) -> bool:
        if WHOLE.profile in profiles:
            return len(profiles) == 1
        if self.rules:
            return _is_buildable(self.rules, tuple(sorted(profiles)))
        return all(profiles.count(name) <= self.fixed.count(name) for name in profiles)


@dataclass(frozen=True, slots=True)
class Listing:
    node: Node
    """Only its name, labels, taints and availability."""
    uuids: tuple[str, ...]
    menus: tuple[Menu, ...]


def outline(node: Node) -> Node | None:
    """What sizing reads of a node, without all that changes as pods come and go."""
    is_ready = node.ready and bool(node.status.gpus) and not node.status.other_plugin
    status = estimate(node, ()).node.status
    if not status.gpus:
        return None
    taints = tuple(taint for taint in node.taints if not taint.key.startswith(_PASSING_TAINTS))
    in_mig_mode = (gpu for gpu, layout in node.spec.layouts.items() if WHOLE not in layout)
    return replace(
        node,
        annotations={},
        spec=Spec(layouts=dict.fromkeys(in_mig_mode, _EMPTY), sharing=node.spec.sharing),
        status=Status(
            gpus=tuple(replace(gpu, links=()) for gpu in status.gpus),
            states={gpu: _as_free(_usable(states)) for gpu, states in status.states.items()},
        ),
        taints=taints,
        ready=is_ready and taints == node.taints,
        capacity={},
        allocatable={},
    )


_EMPTY: Layout = frozenset()


def _usable(states: Mapping[Instance, str]) -> Layout:
    return frozenset(i for i, s in states.items() if s not in (State.SPLIT, State.INCOMPLETE))


@lru_cache(maxsize=4096)
def _as_free(layout: Layout) -> Mapping[Instance, str]:
    return dict.fromkeys(layout, State.FREE)


_NO_SPEC, _NO_STATUS = Spec(), Status()


def listing(node: Node, settings: Settings) -> Listing | None:
    """None if reslice does not serve the node's devices."""
    policy = next(iter(claimants(node, settings.policies)), UNMANAGED).spec
    rules = allot(node, settings.sharing).rules if settings.sharing else ()
    if policy.dry_run and not rules:
        return None
    menus = tuple(_menu_of(node, gpu, policy, rules, settings.table) for gpu in node.status.gpus)
    uuids = tuple(gpu.uuid for gpu in node.status.gpus)
    return Listing(replace(node, spec=_NO_SPEC, status=_NO_STATUS), uuids, menus)


def _menu_of(
    node: Node, gpu: Gpu, policy: PolicySpec, rules: Sequence[Rule], table: Table | None
) -> Menu:
    terms = tuple(
        _Terms(r.profiles, r.resource_name, r.replicas or 0, r.share_mib or 0, r.reserved_mib)
        for r in rules
        if gpu.index in r.gpus
    )
    layout = node.status.states.get(gpu.index, {})
    is_whole = gpu.grid is None or WHOLE in layout
    may_carve = gpu.grid is not None and policy.covers(gpu.index) and not policy.dry_run
    may_switch = may_carve and not gpu.switch_needs_reboot
    if may_switch and policy.mig_mode == MigMode.AUTO:
        can_be_whole = True
    else:
        is_shared_whole = any(not term.profiles for term in terms)
        turns_on = gpu.index in node.spec.layouts or (
            policy.mig_mode == MigMode.ENABLE and not is_shared_whole
        )
        can_be_whole = is_whole and not (may_switch and turns_on)
        may_carve = may_carve and not can_be_whole
    return _menu(
        gpu.model,
        gpu.memory_mib,
        gpu.grid,
        can_be_whole,
        None if may_carve else tuple(sorted(i.profile for i in layout if i != WHOLE)),
        table.for_model(gpu.model) if table and may_carve else None,
        terms,
    )


class _Terms(NamedTuple):
    profiles: tuple[str, ...]
    resource: str
    replicas: int
    share_mib: int
    reserved_mib: int


@lru_cache(maxsize=4096)
def _menu(
    model: str,
    memory_mib: int,
    grid: Grid | None,
    can_be_whole: bool,
    fixed: tuple[str, ...] | None,
    geometries: tuple[Geometry, ...] | None,
    terms: tuple[_Terms, ...],
) -> Menu:
    if grid and not grid.profiles and (family := family_of(model)):
        grid = family.grid  # An older driver lists no profiles while MIG is off.
    gpu = Gpu(0, "", model, memory_mib, grid)
    rules = rules_for(grid, geometries) if grid and fixed is None else None
    bare = Menu(gpu, (), rules, fixed or ())
    slices = [Instance(name, 0) for name in (grid.by_name if grid else ()) if bare.holds((name,))]
    instances = [*slices, WHOLE] if can_be_whole else slices
    return replace(bare, offers=tuple(_offers(gpu, instances, terms)))


def _offers(gpu: Gpu, instances: Iterable[Instance], terms: Sequence[_Terms]) -> Iterable[Offer]:
    for instance in instances:
        memory = memory_of(gpu, instance)
        covering = (t for t in terms if instance.profile in (t.profiles or (WHOLE.profile,)))
        if term := next(covering, None):
            usable = max(memory - term.reserved_mib, 0)
            yield Offer(instance, term.resource, usable, term.replicas, term.share_mib)
        elif not variant(instance.profile):
            yield Offer(instance, instance.resource, memory)


@lru_cache(maxsize=1 << 14)
def _is_buildable(rules: Rules, profiles: tuple[str, ...]) -> bool:
    if sum(rules.grid.by_name[name].size for name in profiles) > rules.grid.width:
        return False
    layout = next(rules.grid.arrangements(profiles), None)
    return layout is not None and rules.allows(layout)
