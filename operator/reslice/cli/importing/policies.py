"""The policies under which nodes go on offering what they did, by the same names."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from reslice.cli.importing import parted, plugin
from reslice.model.names import GROUP, POLICY_KIND, SHARING_KIND
from reslice.model.profiles import WHOLE_GPU, profile_of
from reslice.model.records import Json
from reslice.model.selectors import Requirement, selects

STRATEGY_LABEL = "nvidia.com/mig.strategy"
SINGLE_LABEL = f"{GROUP}/single"
NOS_LABEL = "nos.nebuly.com/gpu-partitioning"


class Term(NamedTuple):
    key: str
    operator: str
    """NotIn also selects a node that lacks the label."""
    values: tuple[str, ...]


class Draft(NamedTuple):
    kind: str
    name: str
    """As wished: it may be neither valid nor unique."""
    terms: tuple[Term, ...]
    spec: Json


class Scope(NamedTuple):
    """The nodes that have one config of the device plugin."""

    name: str
    terms: tuple[Term, ...]
    shared: Mapping[str, plugin.Replicas]


class Strategies(NamedTuple):
    """Which nodes offer their slices as nvidia.com/gpu.

    The label nvidia.com/mig.strategy tells, but changes once GPU Feature Discovery is set to
    `mixed`. So the policies select by it only where nothing else is known.
    """

    is_single: bool | None
    """None if it differs from node to node, or is unknown."""
    nodes: Sequence[Mapping[str, str]] = ()
    """The labels of those that have that one."""

    def narrowed(self, terms: tuple[Term, ...], to_single: bool) -> tuple[Term, ...] | None:
        """Selects those of the terms' nodes that are under `single`, or else the others."""
        if self.is_single is not None:
            return terms if self.is_single == to_single else None
        if not self.nodes:
            return *terms, Term(STRATEGY_LABEL, "In" if to_single else "NotIn", ("single",))
        among = tuple(Requirement(*term) for term in terms)
        found = {it[STRATEGY_LABEL] == "single" for it in self.nodes if selects(among, it)}
        if len(found) == 1:
            return terms if found == {to_single} else None
        return *terms, Term(SINGLE_LABEL, "Exists" if to_single else "DoesNotExist", ())


def for_nos() -> Draft:
    return Draft(POLICY_KIND, "nos", (Term(NOS_LABEL, "In", ("mig",)),), {"migMode": "Keep"})


def partitioning(
    configs: Mapping[str, parted.Config], keep_ready: bool, only_these: bool
) -> Iterator[Draft]:
    """No two select the same node, so their age does not matter."""
    groups: dict[tuple[tuple[int, ...], tuple[tuple[str, int], ...]], list[str]] = {}
    for name, config in configs.items():
        if gpus := config.mig_gpus:
            ready = config.ready if keep_ready else None
            groups.setdefault((gpus, tuple((ready or {}).items())), []).append(name)
    for (gpus, slices), names in groups.items():
        spec: Json = {} if gpus == parted.ALL_GPUS else {"gpus": list(gpus)}
        spec |= {"migMode": "Enable"} | ({"keepReady": dict(slices)} if slices else {})
        title = "mig" if len(names) > 1 and gpus == parted.ALL_GPUS else names[0]
        yield Draft(POLICY_KIND, title, (Term(parted.LABEL, "In", tuple(names)),), spec)
    # Without a policy, nothing would offer these nodes' GPUs once NVIDIA's plugin is gone.
    enabled = tuple(name for names in groups.values() for name in names)
    others = tuple(name for name in configs if name not in enabled)
    if others or not only_these:
        term = Term(parted.LABEL, *(("In", others) if only_these else ("NotIn", enabled)))
        yield Draft(POLICY_KIND, "as-they-are", (term,) if term.values else (), {"migMode": "Keep"})


def scopes(configs: Mapping[str, plugin.Config], default: str | None) -> list[Scope]:
    """Together they cover every node, once."""
    named = [name for name in configs if name != default and configs[name].shared]
    rest = configs[default].shared if default is not None else {}
    # Where the default shares nothing, it also stands for the other configs that share nothing.
    apart = [name for name in configs if name != default] if rest else named
    found = [Scope(n, (Term(plugin.LABEL, "In", (n,)),), configs[n].shared) for n in apart]
    terms = (Term(plugin.LABEL, "NotIn", tuple(apart)),) if apart else ()
    return [*found, Scope((default or "") if rest else "", terms, rest)]


def sharing(scope: Scope, strategies: Strategies) -> Iterator[Draft]:
    for resource, replicas in scope.shared.items():
        spec: Json = {"resourceName": replicas.resource, "replicas": replicas.per_device}
        name = scope.name or "time-slices"
        if not (profile := profile_of(resource)):
            yield Draft(SHARING_KIND, name, scope.terms, spec)
        elif (terms := strategies.narrowed(scope.terms, to_single=False)) is not None:
            spec = {"devices": {"profiles": [profile]}, **spec}
            yield Draft(SHARING_KIND, f"{name}-{profile}", terms, spec)


def single(
    configs: Mapping[str, parted.Config], scope: Scope, strategies: Strategies
) -> Iterator[Draft]:
    """Under the `single` strategy, slices have the name of whole GPUs, and are shared as those."""
    groups: dict[tuple[str, tuple[str, ...], tuple[Term, ...]], list[str]] = {}
    for name, config in configs.items():
        terms = strategies.narrowed((Term(parted.LABEL, "In", (name,)), *scope.terms), True)
        for devices in config.uniform() if terms else ():
            groups.setdefault((*devices, (terms or ())[1:]), []).append(name)
    resource, count = scope.shared.get(WHOLE_GPU, (WHOLE_GPU, 1))
    for (profile, models, others), names in groups.items():
        selected = {"profiles": [profile]} | ({"models": list(models)} if models else {})
        terms = (Term(parted.LABEL, "In", tuple(names)), *others)
        spec = {"devices": selected, "resourceName": resource, "replicas": count}
        yield Draft(SHARING_KIND, f"single-{profile}-{scope.name}", terms, spec)


def selector(terms: tuple[Term, ...]) -> Json:
    labels = {t.key: t.values[0] for t in terms if t.operator == "In" and len(t.values) == 1}
    others = [
        {"key": key, "operator": operator} | ({"values": list(values)} if values else {})
        for key, operator, values in terms
        if key not in labels
    ]
    return {k: v for k, v in (("matchLabels", labels), ("matchExpressions", others)) if v}


def object_name(preferred: str, taken: set[str]) -> str:
    stem = "-".join(["imported", *re.findall("[a-z0-9]+", preferred.lower())])[:58].rstrip("-")
    names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)
