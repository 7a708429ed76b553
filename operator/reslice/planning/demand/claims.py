"""ResourceClaims: one that is not allocated is its pod's demand, and one that is, is use.

The planner allocates no claim. It has the devices made and opened, and the scheduler allocates.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from reslice.model.dra.descriptions import DraStatus
from reslice.model.dra.pod_claims import EXTENDED, PodClaim
from reslice.model.dra.selections import Part, Request, Selection
from reslice.model.layouts import Slice
from reslice.model.neighbours import Neighbour
from reslice.model.neighbours.dra import (
    DeviceClaim,
    DeviceClass,
    ResourceClaim,
    ResourceClaimTemplate,
)
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.reasons import Reason
from reslice.model.text import printable
from reslice.planning.decisions import Waiting
from reslice.planning.demand.selections import Fleet, NotServedError
from reslice.planning.filters.changes import changes
from reslice.planning.filters.nodesets import NodeSets

_K = TypeVar("_K")
_V = TypeVar("_V")
_Key = tuple[str, str]
"""A namespace and a name."""


class _Basis(NamedTuple):
    """All that one pod's demand depends on, beside the GPUs and the classes."""

    pod: Pod
    wanted: tuple[DeviceClaim, ...]
    is_being_bound: bool
    """The scheduler has reserved a claim for it, which it does just before the bind."""
    node: str
    reserved: Mapping[str, int]
    missing: str
    """A claim or template that does not exist."""
    shared: tuple[_Key, ...]
    """The claims among `wanted` that other pods could name too."""


class Claims:
    """Lasts from plan to plan, and does the work again only for what has changed."""

    def __init__(self) -> None:
        self._objects: Sequence[Neighbour] = ()
        self._claims: dict[_Key, ResourceClaim] = {}
        self._templates: dict[_Key, ResourceClaimTemplate] = {}
        self._classes: dict[str, DeviceClass] = {}
        self._allocated: dict[str, Counter[Slice]] = {}
        self._consumers: Counter[str] = Counter()
        self._changed_nodes: set[str] = set()
        self._hardware: object = None
        self._fleet = Fleet(())
        self._served = NodeSets(())
        self._known: dict[str, tuple[_Basis, Pod | Waiting]] = {}

    def allocated_on(self, node: str) -> frozenset[Slice]:
        return frozenset(self._allocated.get(node, ()))

    def take_changed_nodes(self) -> set[str]:
        """Returns those whose allocated devices have changed since the last call."""
        changed, self._changed_nodes = self._changed_nodes, set()
        return changed

    def as_demand(
        self, objects: Sequence[Neighbour], nodes: Sequence[Node], unbound: Sequence[Pod]
    ) -> tuple[Sequence[Pod], list[Waiting]]:
        """Returns the pods with the devices that their claims want, and those that get none."""
        self._update(objects)
        asking = [
            pod
            for pod in unbound
            if pod.resource_claims or pod.slices_without_reuse or pod.uid in self._consumers
        ]
        if not (served := [(n, n.status.dra) for n in nodes if n.status.dra] if asking else ()):
            return unbound, []
        has_reuse = any(_reuses_init_devices(node) for node in nodes if node.status.gpus)
        lacks_reuse = not all(dra.reuses_init_devices for _, dra in served)
        self._note_hardware(served, has_reuse, lacks_reuse)
        reserved = {it.uid: it.slices for node, _ in served for it in node.spec.reservations}
        before, self._known, counted = self._known, {}, set[_Key]()
        for pod in self._in_turn(asking, [node for node, _ in served]):
            basis, old = self._basis(pod, reserved.get(pod.uid, ()), counted), before.get(pod.uid)
            is_same = old and old[0].pod is pod and old[0] == basis
            outcome = old[1] if old and is_same else self._judge(basis, has_reuse, lacks_reuse)
            self._known[pod.uid] = basis, outcome
            if isinstance(outcome, Pod) and outcome.slices:
                counted.update(basis.shared)
        outcomes = {uid: outcome for uid, (_, outcome) in self._known.items()}
        told = [it for it in outcomes.values() if isinstance(it, Waiting)]
        pods = (outcomes.get(pod.uid, pod) for pod in unbound)
        return [it.pod if isinstance(it, Waiting) else it for it in pods], told

    def _in_turn(self, pods: Sequence[Pod], served: Sequence[Node]) -> list[Pod]:
        """A claim that pods share is the demand of the first of them that some node would take."""
        pending = [pod for pod in pods if pod.is_pending]
        sharing = [pod for pod in pending if not all(it.is_own for it in pod.resource_claims)]
        if sharing:
            self._served = self._served.updated(served, sharing)
        unsuited = {it.uid for it in sharing if not self._served.match(it.constraints).suitable}
        return sorted(
            pending, key=lambda it: (it.uid in unsuited, -it.priority, it.created, it.uid)
        )

    def _update(self, objects: Sequence[Neighbour]) -> None:
        if objects is self._objects:
            return
        changed, self._objects = changes(self._objects, objects), objects
        for each, sign in changed.signed():
            key = each.metadata.namespace, each.metadata.name
            if isinstance(each, ResourceClaim):
                _put(self._claims, key, each, sign)
                for uid in each.consumers if each.held else ():
                    _count(self._consumers, uid, sign)
                for node, place in each.held:
                    _count(self._allocated.setdefault(node, Counter()), place, sign)
                    self._changed_nodes.add(node)
                    if not self._allocated[node]:
                        del self._allocated[node]
            elif isinstance(each, ResourceClaimTemplate):
                _put(self._templates, key, each, sign)
            elif isinstance(each, DeviceClass):
                _put(self._classes, each.name, each, sign)
                self._known = {}

    def _note_hardware(self, served: Sequence[tuple[Node, DraStatus]], *traits: bool) -> None:
        hardware = traits, [(node.status.gpus, dra.gpus) for node, dra in served]
        if hardware != self._hardware:
            gpus = ((gpu, dra.gpus.get(gpu.index)) for n, dra in served for gpu in n.status.gpus)
            self._fleet, self._known = Fleet((gpu, it) for gpu, it in gpus if it), {}
        self._hardware = hardware

    def _basis(self, pod: Pod, reserved: Iterable[Slice], counted: set[_Key]) -> _Basis:
        wanted, shared, node, missing = [], [], "", ""
        for named in (it for it in pod.resource_claims if it.name != EXTENDED):
            claim = self._claims.get(key := (pod.namespace, named.claim))
            if claim and claim.status.allocation:
                node = next((name for name, _ in claim.held), node)
            elif not (spec := claim.spec.devices if claim else self._from_template(pod, named)):
                missing = named.claim or named.template
            elif not (claim and (key in counted or key in shared)):
                shared += [key] if claim else []
                wanted.append(spec)
        profiles = Counter(place.instance.profile for place in reserved)
        is_being_bound = pod.uid in self._consumers
        return _Basis(pod, tuple(wanted), is_being_bound, node, profiles, missing, tuple(shared))

    def _from_template(self, pod: Pod, named: PodClaim) -> DeviceClaim | None:
        template = self._templates.get((pod.namespace, named.template))
        return template.spec.spec.devices if template else None

    def _lacking(self, basis: _Basis) -> str | None:
        """Returns an object without which the scheduler places the pod nowhere."""
        options = (it for claim in basis.wanted for each in claim.requests for it in each.options)
        classes = (it.device_class_name for it in options)
        if name := next((it for it in classes if it not in self._classes), None):
            return f"the DeviceClass {name}"
        return f"the claim or template {basis.missing}" if basis.missing else None

    def _judge(self, basis: _Basis, has_reuse: bool, lacks_reuse: bool) -> Pod | Waiting:
        pod = basis.pod
        if basis.is_being_bound:
            return replace(pod, slices={})
        plain = (lacks_reuse and pod.slices_without_reuse) or pod.slices
        own = (Part(tuple(Request(*it) for it in plain.items())),) if plain else ()
        try:
            asks = self._fleet.asks_of(basis.wanted, self._classes)
            if (asks or plain) and (lacking := self._lacking(basis)):
                raise NotServedError(f"{printable(lacking)} does not exist")
            ways = self._fleet.selections(asks) if asks else ()
        except NotServedError as error:
            message = f"Nothing is carved for its claims: {error}."
            return Waiting(replace(pod, slices={}), Reason.CLAIM_NOT_SERVED, message)
        selections = [Selection((*way.parts, *own), basis.node) for way in ways]
        if not ways and own and basis.node:
            selections = [Selection(own, basis.node)]
        elif not ways and plain != pod.slices:
            selections = [Selection(()), Selection(own)] if has_reuse else [Selection(own)]
        if not selections or pod.memory_request:
            return pod
        # What has been reserved or held for it stays its choice.
        first, *others = sorted(selections, key=lambda it: it.wanted != basis.reserved)
        if not first.parts:
            return replace(pod, selection=first, fallbacks=tuple(others))
        return with_selection(replace(pod, fallbacks=tuple(it for it in others if it.parts)), first)


def with_selection(pod: Pod, selection: Selection) -> Pod:
    return replace(pod, slices=selection.wanted, selection=selection)


def _reuses_init_devices(node: Node) -> bool:
    return node.status.dra is None or node.status.dra.reuses_init_devices


def _count(counts: Counter[_K], key: _K, sign: int) -> None:
    counts[key] += sign
    if not counts[key]:
        del counts[key]


def _put(table: dict[_K, _V], key: _K, value: _V, sign: int) -> None:
    if sign > 0:
        table[key] = value
    elif table.get(key) is value:
        del table[key]
