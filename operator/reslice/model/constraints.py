"""What a pod's spec demands of its node and of its neighbours. Preferences are left out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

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
    involves_pods: bool = field(init=False, compare=False, repr=False)
    _hash: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        on_nodes = self.node_selector, self.node_affinity, self.tolerations
        on_pods = self.ports, self.affinity, self.anti_affinity, self.spread
        object.__setattr__(self, "involves_pods", any(on_pods))
        object.__setattr__(self, "_hash", hash((on_nodes, on_pods)))

    def __hash__(self) -> int:
        return self._hash


_shared_constraints = lru_cache(maxsize=4096)(Constraints)


def parse_constraints(spec: Json, namespace: str, labels: Mapping[str, str]) -> Constraints:
    affinity = spec.get("affinity") or {}
    selector, spread = spec.get("nodeSelector"), spec.get("topologySpreadConstraints")
    return _shared_constraints(
        selector_from(selector) if selector else (),
        node_terms((affinity.get("nodeAffinity") or {}).get(REQUIRED)),
        tuple(
            [
                _toleration(t.get("key"), t.get("operator"), t.get("value"), t.get("effect"))
                for t in spec.get("tolerations") or ()
            ]
        ),
        _host_ports(spec),
        _pod_terms(affinity.get("podAffinity"), namespace, labels),
        _pod_terms(affinity.get("podAntiAffinity"), namespace, labels),
        tuple(
            _spread(constraint, namespace, labels)
            for constraint in spread
            if constraint.get("whenUnsatisfiable") != "ScheduleAnyway"
        )
        if spread
        else (),
    )


@lru_cache(maxsize=1024)
def _toleration(*fields: object) -> Toleration:
    return Toleration(*(str(value or "") for value in fields))


def _host_ports(spec: Json) -> tuple[HostPort, ...]:
    lasting = list(spec.get("containers") or ())
    if init := spec.get("initContainers"):
        lasting += (container for container in init if container.get("restartPolicy") == "Always")
    ports = []
    for container in lasting:
        for port in container.get("ports") or ():
            if number := port.get("containerPort" if spec.get("hostNetwork") else "hostPort"):
                protocol, address = port.get("protocol") or "TCP", port.get("hostIP") or ANY_ADDRESS
                ports.append(HostPort(int(number), protocol, address))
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
