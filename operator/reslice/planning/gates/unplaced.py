"""Releases the gated pods that have no place, so that the scheduler and autoscalers can help."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from heapq import merge
from typing import NamedTuple

from reslice.model.assignments import Assignment
from reslice.model.policies import EvictionMode
from reslice.model.profiles import WHOLE_PROFILE, is_slice, resource_of
from reslice.model.requests import ANY_GPU
from reslice.planning.bitsets import NodeMask
from reslice.planning.decisions import Placement, Release
from reslice.planning.default_preemption import DefaultPreemption
from reslice.planning.demand import Demand, Entry
from reslice.planning.demand.groups import Group
from reslice.planning.gates import shares
from reslice.planning.gates.autoscaler import show_to_autoscaler
from reslice.planning.gates.ended import EndedHolders
from reslice.planning.gates.rivals import Rivals
from reslice.planning.index import mask_of
from reslice.planning.memo import Memo
from reslice.planning.nodes.choices import choice_on, emptied
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.observed import Observed
from reslice.planning.other_plugins import OtherPlugins
from reslice.planning.retries import Autoscaling
from reslice.planning.state import CycleState

PREEMPTING = "the scheduler may preempt a pod for it"


def release_unplaced(state: CycleState) -> tuple[list[Release], Autoscaling | None]:
    judge = _Judge(state)
    for group in state.entries.gated.values():
        # Past the gate, an outdated pod would get less memory than it asked for.
        if group.first.key not in state.outdated:
            judge.judge(group)
    judge.release_to_single_nodes()
    shown, autoscaling = show_to_autoscaler(state, judge.for_autoscaler, judge.is_left)
    releases = sorted(judge.releases.values(), key=lambda it: state.entries[it.pod.uid].turn)
    return [*releases, *shown], autoscaling


class _LargeEnough(NamedTuple):
    """A node whose GPUs could hold a demand."""

    allocatable: Mapping[str, float]
    """With no limit on the demand's devices."""
    later: NodeMask
    """The nodes that have yet to be tried."""


class _Judge:
    def __init__(self, state: CycleState) -> None:
        self._state, self._nodes = state, state.nodes
        self.releases: dict[str, Release] = {}
        self.for_autoscaler: list[tuple[Group, bool]] = []
        """The groups that stay gated, and whose pods may be shown without a place."""
        self._kept: list[Group] = []
        """The groups that stay gated, but for the pods that one node can take."""
        self._first_large_enough = Memo(self._first_that_could_hold)
        self._is_any_device = Memo(self._will_any_device_do)
        self._misleading = Memo[tuple[Demand, NodeMask], bool](
            lambda key: shares.could_mislead(state, *key)
        )
        self._rivals = Rivals(state)
        self._ended = EndedHolders(state)
        self._outranked = Memo(self._with_lower_priority)
        self._awaited = Memo(self._awaited_against)
        self._chosen = 0
        """The nodes to which this plan sends a pod to preempt."""
        self._preemption = DefaultPreemption(state.nodes, state.filters)

    def is_left(self, entry: Entry) -> bool:
        """A pod with victims is not: past its gate, the scheduler could preempt a second set.

        Nor is one that cannot mount its claims. Once it could, the scheduler would preempt for it
        sooner than a slice is carved, and until then no autoscaler adds a node for it.
        """
        state, key = self._state, entry.key
        is_served = key in self.releases or isinstance(state.outcomes.get(key), Placement)
        has_victims = key in state.holds and state.holds[key].victims
        if is_served or has_victims or state.filters.unmountable(entry.pod):
            return False
        return not self._ended.may_leave_room(entry)

    def judge(self, group: Group) -> None:
        if not (first := next(filter(self.is_left, group.entries), None)):
            return
        _, _, pod, demand, is_ordered, _ = first
        if pod.asks_by_memory and not self._is_any_device[demand]:
            return
        suitable = self._state.filters.suitable(pod)
        if pod.asks_by_memory:
            self._judge_line(group, suitable & self._nodes.live, "no node could hold it")
        elif self._could_be_misled(first):
            self._kept.append(group)
            # Where an autoscaler can be, a pool that never grows is worse than one failed pod.
            may_grow = self._state.filters.selected(pod) & self._nodes.where(_has_provider)
            if may_grow and not shares.fits_a_total(self._state, first):
                self.for_autoscaler.append((group._replace(entries=[first]), True))
        elif is_ordered and all(map(_is_device, demand.wanted)):
            self._judge_line(
                group, suitable & self._nodes.ordered, "no ordered policy can serve it"
            )
            self._kept.append(group)
        else:
            calm = (e for e in group.entries if not self._rivals.are_served(e.pod, suitable))
            self._release(calm, "there is no place for it, nor a turn to wait for")

    def _judge_line(self, group: Group, among: NodeMask, hopeless: str) -> None:
        """Keeps the pods that will get a place among these nodes, unless they may preempt."""
        pod, demand = group.first.pod, group.first.demand
        if not self._could_ever_run(demand, among, group.largest_requests):
            too_large = (
                e for e in group.entries if not self._could_ever_run(demand, among, e.pod.requests)
            )
            self._release(too_large, hopeless)
        if pod.may_preempt and among & self._outranked[demand, pod.priority]:
            self._release(group.entries, PREEMPTING)
        else:
            self.for_autoscaler.append((group, False))

    def _release(self, entries: Iterable[Entry], cause: str) -> None:
        self.releases |= {e.key: Release(e.pod, cause) for e in entries if self.is_left(e)}

    def release_to_single_nodes(self) -> None:
        """Lets as many go, in turn, as other plugins' nodes and the scheduler's victims allow."""
        hopeful = (group.entries for group in self._kept if self._may_have_a_node(group.first))
        for entry in filter(self.is_left, merge(*hopeful)):
            pod = entry.pod
            if name := self._others.node_for(pod):
                self._others.take(pod, name)
                cause = f"node {name}, which reslice does not serve, has room for it"
            elif node := next(self._to_preempt_on(entry), None):
                name, cause = node.name, PREEMPTING
                self._chosen |= mask_of([node])
            else:
                continue
            pin = Assignment(node=name, devices=()) if self._could_be_misled(entry) else None
            self.releases[entry.key] = Release(pod, cause, name, pin, pins=bool(pin))

    def _may_have_a_node(self, entry: Entry) -> bool:
        if self._with_victims(entry):
            return True
        return self._has_others and bool(self._others.node_for(replace(entry.pod, requests={})))

    def _could_be_misled(self, entry: Entry) -> bool:
        """Also by a node that is away for now, since the gate could not be put back."""
        return self._misleading[entry.demand, self._state.filters.selected(entry.pod)]

    def _with_victims(self, entry: Entry) -> NodeMask:
        pod = entry.pod
        if not self._could_be_misled(entry):
            return 0
        if not (pod.may_preempt and self._preemption.outranked_by(pod)):
            return 0
        nodes = shares.nodes_to_preempt_on(self._state, entry.demand, pod.priority)
        taken = self._chosen | self._awaited[pod.priority]
        return nodes & (self._nodes.live | self._nodes.dry_run) & ~taken

    def _to_preempt_on(self, entry: Entry) -> Iterator[NodeInfo]:
        pod, preemption = entry.pod, self._preemption
        if not (nodes := self._with_victims(entry)):
            return iter(())
        allowed, outranked = self._state.filters.allowed(pod, nodes), preemption.outranked_by(pod)
        return self._nodes.among(allowed or preemption.nodes_for(pod, nodes & outranked))

    def _will_any_device_do(self, demand: Demand) -> bool:
        """The scheduler knows nothing of a shared device's memory, nor of GPU types."""
        wanted, request = demand.wanted, demand.memory_request
        if not (all(map(_is_device, wanted)) and self._nodes.shared_kinds.isdisjoint(wanted)):
            return False
        return not request or (
            request.gpus == ANY_GPU and all(each.shares == 1 for each in request.containers)
        )

    def _could_ever_run(self, demand: Demand, among: NodeMask, requests: Mapping[str, int]) -> bool:
        """Whether one of these nodes would have all of that, if it were empty."""
        node = self._first_large_enough[demand, among]
        while node and any(node.allocatable.get(name, 0) < n for name, n in requests.items()):
            node = self._first_large_enough[demand, node.later]
        return node is not None

    def _first_that_could_hold(self, key: tuple[Demand, NodeMask]) -> _LargeEnough | None:
        demand, among = key
        for node in self._nodes.among(among):
            if node.observed.recall(_could_hold, demand):
                devices = dict.fromkeys(map(resource_of, demand.wanted), math.inf)
                later = among >> node.position + 1 << node.position + 1
                return _LargeEnough({**node.observed.node.allocatable, **devices}, later)
        return None

    def _with_lower_priority(self, key: tuple[Demand, int]) -> NodeMask:
        """A gate would otherwise take away what a PriorityClass has always done."""
        (demand, priority), nodes = key, -1
        for kind in demand.wanted:
            groups = self._nodes.by(_least_preemptible_priority, kind).items()
            nodes &= sum(group for least, group in groups if least is not None and least < priority)
        return nodes

    def _awaited_against(self, priority: int) -> NodeMask:
        """Returns the nodes on which a released pod has yet to be bound, and may take the victims.

        A lower pod that the scheduler has refused, and makes no room for, may be there for good.
        """
        released = (entry.pod for entry in self._state.entries.in_motion.values())
        pods = (
            it
            for it in released
            if it.priority >= priority or it.nominated_node or not it.unschedulable
        )
        nodes = (self._nodes.get(pod.assignment.node) for pod in pods if pod.assignment)
        return mask_of({node.name: node for node in nodes if node}.values())

    @cached_property
    def _has_others(self) -> bool:
        return self._nodes.served.bit_count() < len(self._state.snapshot.nodes)

    @cached_property
    def _others(self) -> OtherPlugins:
        return OtherPlugins(self._state)


def _is_device(kind: str) -> bool:
    return kind == WHOLE_PROFILE or is_slice(kind)


def _has_provider(node: NodeInfo) -> bool:
    return node.observed.node.has_provider


def _could_hold(observed: Observed, demand: Demand) -> bool:
    node = emptied(NodeInfo.of(observed, 0))
    return choice_on(node, demand.wanted, demand.memory_request) is not None


def _least_preemptible_priority(node: NodeInfo, kind: str) -> int | None:
    is_left_to_scheduler = node.observed.policy.spec.eviction == EvictionMode.NEVER
    is_left_to_scheduler &= not node.observed.is_dra
    return node.observed.least_priorities.get(kind) if is_left_to_scheduler else None
