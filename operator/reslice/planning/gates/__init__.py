"""When a pod is let through our scheduling gate, and which devices are recorded on it."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple

from reslice.model.layouts import Slice
from reslice.model.pods import Pod
from reslice.model.policies import EvictionMode
from reslice.model.profiles import WHOLE_PROFILE, is_slice, resource_of
from reslice.model.requests import ANY_GPU, MemoryRequest
from reslice.planning.bitsets import NodeMask
from reslice.planning.decisions import Placement, Release
from reslice.planning.demand import Demand, Entry
from reslice.planning.gates.autoscaler import show_to_autoscaler
from reslice.planning.gates.races import could_lose
from reslice.planning.memo import Memo
from reslice.planning.nodes.choices import choice_on, emptied
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.observed import Observed
from reslice.planning.other_plugins import OtherPlugins
from reslice.planning.retries import Autoscaling
from reslice.planning.sharing.grants import assigned_devices, assignment_of
from reslice.planning.state import CycleState


def open_gates(state: CycleState) -> tuple[tuple[Release, ...], Autoscaling | None]:
    """Returns the releases, and what the next plan needs to know of those for an autoscaler."""
    placements = (outcome for outcome in state.outcomes.values() if isinstance(outcome, Placement))
    releases = [release for it in placements if (release := _to_its_place(state, it))]
    releases += [
        Release(pod, _why_not_ours(pod)) for pod in state.others.values() if pod.has_our_gate
    ]

    keeper, kept = _Keeper(state), []
    for entry in _unplaced(state, has_our_gate=True):
        request = entry.pod.memory_request
        if request is None or _may_go_unassigned(state, entry, request):
            if cause := keeper.cause_to_release(entry):
                releases.append(Release(entry.pod, cause))
            else:
                kept.append(entry.pod)
    ungated = [entry.pod for entry in _unplaced(state, has_our_gate=False)] if kept else []
    shown, autoscaling = show_to_autoscaler(state, kept, ungated)

    for node in state.nodes.among(state.nodes.where(_needs_corrections)):
        releases += node.observed.recall(_corrections)
    return (*releases, *shown), autoscaling


def _unplaced(state: CycleState, has_our_gate: bool) -> list[Entry]:
    """A pod with victims is left out: past its gate, the scheduler could preempt a second set."""
    served = {key for key, outcome in state.outcomes.items() if isinstance(outcome, Placement)}
    served.update(key for key, hold in state.holds.items() if hold.victims)
    entries = state.entries.in_turn if state.entries.gated else ()
    return [e for e in entries if e.pod.has_our_gate == has_our_gate and e.key not in served]


def _why_not_ours(pod: Pod) -> str:
    return "reslice does not plan for it" if pod.over_limit else "it asks for no GPU"


def _to_its_place(state: CycleState, placement: Placement) -> Release | None:
    pod, request = placement.pod, placement.pod.memory_request
    if not (pod.has_our_gate or request):
        return None
    node = state.nodes[placement.node]
    if pod.has_our_gate:
        if request and could_lose(state, node, placement):
            return None
        if placement.carving or not all(_is_on_offer(node, s) for s in placement.slices):
            return None
    stored = node.observed.node
    assignment = (
        assignment_of(request, stored, placement.slices, placement.shares) if request else None
    )
    # A pod without a gate is bound whenever the scheduler likes, so its record cannot wait.
    if pod.has_our_gate or assignment != pod.assignment:
        return Release(pod, f"it gets {placement.devices}", node.name, assignment)
    return None


def _is_on_offer(node: NodeInfo, place: Slice) -> bool:
    """A device that awaits its shape would leave the scheduler counting the shares of others."""
    if not node.observed.pool.is_shared(place):
        return True
    device = node.pool.device(place)
    tally = node.observed.node.status.shares.get(place.gpu, {}).get(place.instance)
    meant = resource_of(device.kind), device.total
    return tally is not None and (tally.resource, tally.total) == meant


def _may_go_unassigned(state: CycleState, entry: Entry, request: MemoryRequest) -> bool:
    """The scheduler knows nothing of a shared device's memory, nor of GPU types."""
    is_any_gpu = request.gpus is ANY_GPU or request.gpus == ANY_GPU  # The second test is slow.
    if not (is_any_gpu and _is_unshared(entry.demand, state.nodes.shared_kinds)):
        return False
    return all(container.shares == 1 for container in request.containers)


@lru_cache(maxsize=1024)
def _is_unshared(demand: Demand, shared_kinds: frozenset[str]) -> bool:
    is_devices = all(kind == WHOLE_PROFILE or is_slice(kind) for kind in demand.wanted)
    return is_devices and shared_kinds.isdisjoint(demand.wanted)


def _needs_corrections(node: NodeInfo) -> bool:
    return bool(node.observed.recall(_corrections))


def _corrections(observed: Observed) -> list[Release]:
    return [
        release
        for pod in observed.bound
        if pod.memory_request
        for release in _corrected(observed, pod)
    ]


def _corrected(observed: Observed, pod: Pod) -> Iterator[Release]:
    """Where another pod took its slice first, a pod got one like it."""
    if not (request := pod.memory_request) or not pod.admitted:
        return
    held = [place for place, holder in observed.holders.items() if holder == pod.key]
    asked = Counter(it.resource for it in request.containers for _ in range(it.count))
    # Only one of the pods that share a device is named as its holder.
    unshared = Counter(s.instance.resource for s in held if not observed.pool.is_shared(s))
    if unshared == asked and set(assigned_devices(pod, observed.node)) != set(held):
        assignment = assignment_of(request, observed.node, held, ())
        yield Release(pod, "it holds other devices", observed.node.name, assignment)


class _LargeEnough(NamedTuple):
    """A node whose GPUs could hold a demand."""

    allocatable: Mapping[str, float]
    """With no limit on the demand's devices."""
    later: NodeMask
    """The nodes that have yet to be tried."""


class _Keeper:
    """Judges the gated entries that have no place."""

    def __init__(self, state: CycleState) -> None:
        self._state, self._nodes = state, state.nodes
        self._first_large_enough = Memo(self._first_that_could_hold)
        self._by_group: dict[Hashable, tuple[_LargeEnough | None, bool]] = {}

    def cause_to_release(self, entry: Entry) -> str | None:
        pod, by_memory = entry.pod, entry.pod.memory_request is not None
        # Equal constraints are usually one object, and a backlog has few of them.
        group = id(pod.constraints), entry.demand, pod.priority, by_memory
        if (known := self._by_group.get(group)) is None:
            nodes = self._nodes
            among = self._state.filters.suitable(pod) & (nodes.live if by_memory else nodes.ordered)
            may_preempt = bool(among & self._with_lower_priority(entry.demand, pod.priority))
            known = self._by_group[group] = (
                self._first_large_enough[entry.demand, among],
                may_preempt,
            )
        if not self._could_ever_run(entry, known[0]):
            return "no node could hold it" if by_memory else "no ordered policy can serve it"
        if known[1]:
            return "the scheduler may preempt a pod for it"
        if by_memory or not (node := self._others.node_for(pod)):
            return None
        self._others.take(pod, node)
        return f"node {node}, which reslice does not serve, has room for it"

    def _could_ever_run(self, entry: Entry, node: _LargeEnough | None) -> bool:
        """Whether this node or a later one would have all that it asks for, if it were empty."""
        while node:
            for name, amount in entry.pod.requests.items():
                if node.allocatable.get(name, 0) < amount:
                    break
            else:
                return True
            node = self._first_large_enough[entry.demand, node.later]
        return False

    def _first_that_could_hold(self, key: tuple[Demand, NodeMask]) -> _LargeEnough | None:
        demand, among = key
        for node in self._nodes.among(among):
            if node.observed.recall(_could_hold, demand):
                devices = dict.fromkeys(map(resource_of, demand.wanted), math.inf)
                later = among >> node.position + 1 << node.position + 1
                return _LargeEnough({**node.observed.node.allocatable, **devices}, later)
        return None

    def _with_lower_priority(self, demand: Demand, priority: int) -> NodeMask:
        """A gate would otherwise take away what a PriorityClass has always done."""
        nodes = -1
        for kind in demand.wanted:
            groups = self._nodes.by(_least_preemptible_priority, kind).items()
            nodes &= sum(group for least, group in groups if least is not None and least < priority)
        return nodes

    @cached_property
    def _others(self) -> OtherPlugins:
        return OtherPlugins(self._state)


def _could_hold(observed: Observed, demand: Demand) -> bool:
    node = emptied(NodeInfo.of(observed, 0))
    return choice_on(node, demand.wanted, demand.memory_request) is not None


def _least_preemptible_priority(node: NodeInfo, kind: str) -> int | None:
    is_left_to_scheduler = node.observed.policy.spec.eviction == EvictionMode.NEVER
    return node.observed.least_priorities.get(kind) if is_left_to_scheduler else None
