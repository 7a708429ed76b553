"""The cheapest set of victims in the cluster: the lowest priority, and then the fewest pods."""

from collections.abc import Collection, Iterator, Mapping, Set
from itertools import islice

from reslice.model.layouts import WHOLE
from reslice.model.pods import Pod
from reslice.model.policies import MigMode
from reslice.planning.bitsets import NodeMask
from reslice.planning.decisions import Hold
from reslice.planning.demand import Entry, demand_for
from reslice.planning.gpus.fitting import fit, largest_profile
from reslice.planning.gpus.gpuinfo import Gpus
from reslice.planning.index import mask_of
from reslice.planning.memo import Memo
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.preemption.candidates import Candidates, Question, least_cost_on
from reslice.planning.preemption.clearing import Clearance, Clearer, Steps, vacated
from reslice.planning.preemption.limits import Budgets
from reslice.planning.preemption.moves import Mover
from reslice.planning.preemption.sets import OVERDUE_SECONDS, VictimSet, hold_for, victim_set
from reslice.planning.preemption.victims import (
    HOPELESS,
    PodsByDevice,
    cost_of,
    is_preempted,
    may_evict,
    moved_among,
    pods_by_device,
    stands_in_for_scheduler,
)
from reslice.planning.scoring import Nodes
from reslice.planning.state import CycleState

STEPS = 30_000
"""For a whole plan. Each pod may use half of what is left."""
STEPS_TO_IMPROVE = 3000
"""Once a pod has a set."""
LEAVING_SECONDS = 120
"""A terminating pod is waited for if its grace period ends this soon."""

_NODES_PER_STEP = 8
_NODES_EXPLAINED = 32


class UnderWay:
    """What the sets that are under way keep other sets from: victims, GPUs and budgets."""

    def __init__(self, state: CycleState) -> None:
        self.budgets = Budgets(state.nodes)
        self.victims: set[str] = set()
        self.gpus: set[tuple[str, int]] = set()

    def add(self, chosen: VictimSet) -> None:
        self.budgets.spend(chosen.remaining)
        self.victims.update(chosen.uids)
        self.gpus.update((chosen.node, gpu) for gpu in chosen.gpus)

    def remove(self, chosen: VictimSet) -> None:
        self.budgets.spend(chosen.remaining, -1)
        self.victims.difference_update(chosen.uids)
        self.gpus.difference_update((chosen.node, gpu) for gpu in chosen.gpus)


def outranked_holds(state: CycleState, entry: Entry, node: NodeInfo) -> list[Hold]:
    """Returns the node's holds that are for entries behind this one, and have no victims."""
    keys = [r.uid for r in node.reservations if r.is_hold and not r.victims]
    return [
        state.holds[key]
        for key in keys
        if (state.gang_of.get(key) or state.entries[key]).turn > entry.turn
        and not any(hold.victims for hold in state.holds_with(key))
    ]


def frees_enough(state: CycleState, pod: Pod, node: NodeInfo, victims: Collection[Pod]) -> bool:
    """Whether the node would have the pod's other resources, such as CPU."""
    lacking = state.filters.lacking(pod, node.position)
    return all(sum(v.requests.get(name, 0) for v in victims) >= n for name, n in lacking)


class Finder:
    """All searches of one finder share its steps."""

    def __init__(
        self, state: CycleState, nodes: Nodes, under_way: UnderWay, replacing_on: NodeMask
    ) -> None:
        self.state, self.nodes, self.under_way = state, nodes, under_way
        self.replacing_on = replacing_on
        self.steps = Steps(STEPS)
        self._rankings = Memo(self._cheapest_first)
        self._guarded = Memo(self._guarded_nodes)

    def find(self, entry: Entry, among: NodeMask, moves: bool) -> VictimSet | None:
        # The scheduler will preempt a pod that has its claim anyway, so that one's place is best.
        holders = {pod.uid for pod in self.state.filters.claim_holders(entry.pod) if pod.slices}
        found = self._find(entry, among, moves, holders) if holders else None
        return found or self._find(entry, among, moves, set())

    def candidates(self, entry: Entry, among: NodeMask, moves: bool) -> Candidates | None:
        """Returns the nodes to search, or None if it is plain that there is no set."""
        question = self._question(entry, moves) if self.steps.left > 1 else None
        return (question and self._rankings[question, among]) or None

    def is_guarded(self, entry: Entry, among: NodeMask, moves: bool) -> bool:
        """Whether budgets alone keep one of the most promising nodes from being searched."""
        if not (among := among & self.nodes.where(_has_budgets)):
            return False
        if not (self._may_search(entry.pod, moves) and (question := self._question(entry, moves))):
            return False
        allowed = self.state.filters.allowed_but_for_resources(entry.pod)
        guarded = self.nodes.among(allowed & self._guarded[question, among])
        if entry.demand.count == 1:
            return any(guarded)
        return any(_could_clear(node, entry.pod, moves) for node in islice(guarded, 2))

    def _may_search(self, pod: Pod, moves: bool) -> bool:
        return (moves or pod.may_preempt) and self.nodes.shared_kinds.isdisjoint(pod.slices)

    def _question(self, entry: Entry, moves: bool) -> Question | None:
        movable = self._with_room(entry) if moves else frozenset()
        if moves and not movable:
            return None
        return Question(largest_profile(entry.demand.wanted), entry.pod.priority, movable)

    def _guarded_nodes(self, key: tuple[Question, NodeMask]) -> NodeMask:
        question, among = key
        unheeding = Candidates(self.nodes, among, question._replace(heeds_budgets=False))
        nodes = (self.nodes.at(position) for _, position in islice(unheeding, _NODES_EXPLAINED))
        return mask_of(node for node in nodes if least_cost_on(node.observed, question) >= HOPELESS)

    def _with_room(self, entry: Entry) -> frozenset[str]:
        """Returns the profiles that a replacement could get, also in the entry's own held space."""
        nodes, hold = self.nodes, self.state.holds.get(entry.key)
        opened = nodes[hold.node].without_hold(hold).gpus.values() if hold else ()
        return frozenset(
            profile
            for profile in (*nodes.profiles, WHOLE.profile)
            if nodes.with_room(demand_for({profile: 1})) & self.replacing_on
            or any(gpu.ways[profile] for gpu in opened)
        )

    def _find(
        self, entry: Entry, among: NodeMask, moves: bool, including: Set[str]
    ) -> VictimSet | None:
        state, nodes, pod = self.state, self.nodes, entry.pod
        if not self._may_search(pod, moves):
            return None
        if not (ranking := self.candidates(entry, among, moves)):
            return None
        # Resources are judged set by set, since the victims free some.
        among &= state.filters.allowed_but_for_resources(pod)
        if hold := state.holds.get(entry.key):
            # The space that it has been waiting for may be where the replacements would go.
            nodes = nodes.fork()
            nodes.put(nodes[hold.node].without_hold(hold), makes_room=True)
        search = _Search(self, nodes, entry, moves, including, Steps(share := self.steps.left // 2))
        for least, position in ranking if among else ():
            if least >= search.cost or search.steps.left <= search.last_step:
                break
            if among >> position & 1:
                search.try_on(nodes.at(position))
        self.steps.left -= share - search.steps.left
        return search.best

    def _cheapest_first(self, key: tuple[Question, NodeMask]) -> Candidates:
        question, among = key
        self.steps.left -= among.bit_count() // _NODES_PER_STEP
        return Candidates(self.nodes, among, question)


def _could_clear(node: NodeInfo, pod: Pod, moves: bool) -> bool:
    """Whether the pod would fit if all whom it may evict were gone."""
    gpus = dict(node.gpus)
    for index, pods in pods_by_device(node.observed).items():
        if index in gpus:
            freed = [instance for instance in pods if may_evict(pods[instance], pod, moves)]
            gpus[index] = vacated(gpus[index], freed)
    return fit(gpus, pod.slices) is not None


def _has_budgets(node: NodeInfo) -> bool:
    return bool(node.observed.budgets)


class _Search:
    """For one entry, node after node."""

    def __init__(
        self,
        finder: Finder,
        nodes: Nodes,
        entry: Entry,
        moves: bool,
        including: Set[str],
        steps: Steps,
    ) -> None:
        """`including` are the UIDs of pods that a set must have among its victims."""
        self._state, self._under_way = finder.state, finder.under_way
        self._mover = Mover(finder.state, nodes, finder.replacing_on)
        self._entry, self._moves, self._including, self.steps = entry, moves, including, steps
        self.best: VictimSet | None = None
        self.cost = HOPELESS
        self.last_step = 0
        self._has_room: dict[object, bool] = {}

    def try_on(self, node: NodeInfo) -> None:
        wanted = self._entry.pod.slices
        if not node.observed.has_table or not node.debt.keys().isdisjoint(wanted):
            return
        is_affordable = self._under_way.budgets.covers
        for gpus in self._usable(node):
            clearer = Clearer(gpus, self._pods(node), is_affordable, self.steps)
            for clearance in clearer.clearances(wanted, lambda: self.cost):
                if found := self._if_sound(node, clearance):
                    self.best, self.cost = found, cost_of(clearance.victims.values())
                    self.last_step = max(self.last_step, self.steps.left - STEPS_TO_IMPROVE)

    def _usable(self, node: NodeInfo) -> Iterator[Gpus]:
        """Yields each set of GPUs that could serve the entry once they are clear."""
        observed, entry, policy = node.observed, self._entry, node.observed.policy.spec
        for hold in outranked_holds(self._state, entry, node):
            node = node.without_hold(hold)
        attempts = self._state.attempts.get(entry.key)
        failed = attempts.failed_gpus if attempts else ()
        enables, is_static = policy.mig_mode == MigMode.ENABLE, stands_in_for_scheduler(node)
        for group in node.gpu_groups(entry.pod.restriction):
            yield {
                index: gpu.but(carvable=False) if is_static else gpu
                for index, gpu in group.items()
                if policy.covers(index) or is_static
                if (node.name, index) not in self._under_way.gpus
                and (node.name, index) not in failed
                # It would have MIG turned on as soon as it is idle.
                and not (
                    index in observed.kept_specs or (enables and index in observed.switched_off)
                )
            }

    def _pods(self, node: NodeInfo) -> PodsByDevice:
        """Returns the pods that may go. A slice that would stand in for a faulty one never does."""
        observed, pods = node.observed, pods_by_device(node.observed)
        needed: Mapping[str, int] = observed.owed if observed.is_impaired else {}
        self.steps.left -= sum(map(len, pods.values())) // 4
        return {
            gpu: {i: pod for i, pod in known.items() if i.profile not in needed and self._may(pod)}
            for gpu, known in pods.items()
        }

    def _may(self, victim: Pod) -> bool:
        pod, state = self._entry.pod, self._state
        if victim.uid in self._under_way.victims or victim.uid in state.snapshot.refusals:
            return False
        if victim.uid in state.vacated:
            return False
        if victim.terminating:
            state.reviews.append(victim.leaves_at - LEAVING_SECONDS)
            return -OVERDUE_SECONDS < victim.leaves_at - state.now <= LEAVING_SECONDS
        if not may_evict(victim, pod, self._moves):
            return False
        if is_preempted(victim, pod):
            return True
        kind = id(victim.requests), victim.constraints, victim.memory_request
        if kind not in self._has_room:
            self.steps.left -= 5
            self._has_room[kind] = self._mover.has_room(victim)
        return self._has_room[kind]

    def _if_sound(self, node: NodeInfo, clearance: Clearance) -> VictimSet | None:
        state, pod, victims = self._state, self._entry.pod, clearance.victims.values()
        if not victims or not self._including <= clearance.victims.keys():
            return None
        if not frees_enough(state, pod, node, victims):
            return None
        slices = tuple(sorted(clearance.slices))
        found = victim_set(state.snapshot, self._entry, node, slices, clearance.victims)
        if not (moved := moved_among(victims, pod)):
            return found
        held = node.with_hold(hold_for(found, node))
        fits = self.steps.left > 0 and self._mover.all_fit(pod, held, victims, moved, self.steps)
        return found if fits else None
