"""What a pod's spec demands of its node and of its neighbours. Preferences are left out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from reslice.model import limits, pod_object
from reslice.model.pod_object import PodSpec
from reslice.model.records import Json
from reslice.model.selectors import (
    NOBODY,
    NodeTerm,
    Peers,
    Requirement,
    Selector,
    Toleration,
    node_terms,
    selector_from,
)

ANY_ADDRESS = "0.0.0.0"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class HostPort(NamedTuple):
    number: int
    protocol: str
    address: str


class PodTerm(NamedTuple):
    """One term of a pod affinity or anti-affinity."""

    peers: Peers
    topology_key: str


class Spread(NamedTuple):
    peers: Peers
    topology_key: str
    max_skew: int
    min_domains: int
    honors_node_affinity: bool
    honors_taints: bool


@dataclass(frozen=True, slots=True)
class Constraints:
    """Where a pod may run. Cheap to hash, so that a thousand replicas are judged once."""

    node_selector: Selector = ()
    node_affinity: tuple[NodeTerm, ...] | None = None
    tolerations: tuple[Toleration, ...] = ()
    ports: tuple[HostPort, ...] = ()
    affinity: tuple[PodTerm, ...] = ()
    anti_affinity: tuple[PodTerm, ...] = ()
    spread: tuple[Spread, ...] = ()
    over_limit: str | None = None
    """Which limit the pod is past. Only what keeps other pods away is then left here."""
    involves_pods: bool = field(init=False, compare=False, repr=False)
    _hash: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        on_nodes = self.node_selector, self.node_affinity, self.tolerations
        on_pods = self.ports, self.affinity, self.anti_affinity, self.spread
        object.__setattr__(self, "involves_pods", any(on_pods))
        object.__setattr__(self, "_hash", hash((on_nodes, on_pods)))

    def __hash__(self) -> int:
        return self._hash


_UNCONSTRAINED = Constraints()


def parse_constraints(spec: Json, namespace: str, labels: Mapping[str, str]) -> Constraints:
    return constraints_of(msgspec.convert(spec, PodSpec), namespace, labels)


def constraints_of(spec: PodSpec, namespace: str, labels: Mapping[str, str]) -> Constraints:
    """Equal constraints are usually one object."""
    ports, spread = _host_ports(spec), spec.topology_spread_constraints
    if not (spec.tolerations or spec.node_selector or spec.affinity or spread or ports):
        return _UNCONSTRAINED
    affinity = spec.affinity or {}
    return _within_limits(
        selector_from(spec.node_selector) if spec.node_selector else (),
        node_terms((affinity.get("nodeAffinity") or {}).get(REQUIRED)),
        _tolerations(spec.tolerations or ()),
        ports,
        _pod_terms(affinity.get("podAffinity"), namespace, labels),
        _pod_terms(affinity.get("podAntiAffinity"), namespace, labels),
        _spreads(spread, namespace, labels),
    )


@lru_cache(maxsize=4096)
def _within_limits(*fields: Any) -> Constraints:
    whole = Constraints(*fields)
    terms: tuple[PodTerm | Spread, ...] = (*whole.affinity, *whole.anti_affinity, *whole.spread)
    of_nodes = [term.labels + term.fields for term in whole.node_affinity or ()]
    excess = limits.first_excess(
        (len(terms), limits.MAX_POD_TERMS, "terms of pod affinity and topology spread"),
        (len(whole.tolerations), limits.MAX_TOLERATIONS, "tolerations"),
        (len(whole.ports), limits.MAX_HOST_PORTS, "host ports"),
        (len(of_nodes), limits.MAX_LABEL_REQUIREMENTS, "terms of node affinity"),
    ) or _excess_of([whole.node_selector, *of_nodes], terms)
    if not excess:
        return whole
    # The pod may be bound all the same, and must go on keeping others away.
    kept = whole.anti_affinity[: limits.MAX_POD_TERMS]
    while _excess_of([], kept):
        kept = kept[:-1]
    return Constraints(ports=whole.ports, anti_affinity=kept, over_limit=excess)


def _excess_of(selectors: Iterable[Selector], terms: Iterable[PodTerm | Spread]) -> str | None:
    requirements = [requirement for selector in selectors for requirement in selector]
    values = 0
    for term in terms:
        requirements += term.peers.selector + (term.peers.namespace_selector or ())
        values += len(term.peers.namespaces)
    values += sum([len(requirement.values) for requirement in requirements])
    return limits.first_excess(
        (len(requirements), limits.MAX_LABEL_REQUIREMENTS, "label requirements"),
        (values, limits.MAX_LABEL_VALUES, "values in its selectors"),
    )


@lru_cache(maxsize=1024)
def _tolerations(stated: tuple[pod_object.Toleration, ...]) -> tuple[Toleration, ...]:
    return tuple(
        Toleration(t.key or "", t.operator or "", str(t.value or ""), t.effect or "")
        for t in stated
    )


def _host_ports(spec: PodSpec) -> tuple[HostPort, ...]:
    lasting = spec.containers or []
    if spec.init_containers:
        lasting = lasting + [c for c in spec.init_containers if c.restart_policy == "Always"]
    ports = []
    for container in lasting:
        for port in container.ports or ():
            if number := port.container_port if spec.host_network else port.host_port:
                ports.append(HostPort(number, port.protocol or "TCP", port.host_ip or ANY_ADDRESS))
    return tuple(ports)


def _pod_terms(raw: Json | None, namespace: str, labels: Mapping[str, str]) -> tuple[PodTerm, ...]:
    if not raw:
        return ()
    return tuple(
        PodTerm(_term_peers(term, namespace, labels), term["topologyKey"])
        for term in raw.get(REQUIRED) or ()
    )


def _term_peers(term: Json, namespace: str, labels: Mapping[str, str]) -> Peers:
    selector = _label_selector(term.get("labelSelector"))
    if selector is None:
        return NOBODY
    # The API server writes these keys into the selector once. Labels that change later do not.
    written = {requirement.key for requirement in selector}
    for keys, operator in (("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn")):
        selector += tuple(
            Requirement(key, operator, (labels[key],))
            for key in term.get(keys) or ()
            if key in labels and key not in written
        )
    namespace_selector = _label_selector(term.get("namespaceSelector"))
    default = (namespace,) if namespace_selector is None else ()
    return Peers(selector, tuple(term.get("namespaces") or default), namespace_selector)


def _spreads(
    raw: list[Json] | None, namespace: str, labels: Mapping[str, str]
) -> tuple[Spread, ...]:
    if not raw:
        return ()
    required = (rule for rule in raw if rule.get("whenUnsatisfiable") != "ScheduleAnyway")
    return tuple(_spread(rule, namespace, labels) for rule in required)


def _spread(raw: Json, namespace: str, labels: Mapping[str, str]) -> Spread:
    selector = _label_selector(raw.get("labelSelector"))
    if selector is not None:
        own = {key: labels[key] for key in raw.get("matchLabelKeys") or () if key in labels}
        selector = tuple(dict.fromkeys(selector + selector_from(own)))
    return Spread(
        # Here, unlike in an affinity term, the scheduler counts no pod for an empty selector.
        peers=Peers(selector, (namespace,)) if selector else NOBODY,
        topology_key=raw["topologyKey"],
        max_skew=int(raw["maxSkew"]),
        min_domains=int(raw.get("minDomains") or 1),
        honors_node_affinity=raw.get("nodeAffinityPolicy") != "Ignore",
        honors_taints=raw.get("nodeTaintsPolicy") == "Honor",
    )


def _label_selector(raw: Json | None) -> Selector | None:
    if raw is None:
        return None
    return selector_from(raw.get("matchLabels"), raw.get("matchExpressions"))
