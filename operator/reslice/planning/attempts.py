"""Finds the next place for a pod whose reservation has expired.

The scheduler may leave a slice unused because its pod is in a gang that we do not know of. So each
such pod counts on idle devices of its own, in queue order. The first gang in line then comes to
have all that it needs, since the pods behind it carve around those devices.
"""

from collections.abc import Callable, Set
from dataclasses import replace

from reslice.model.pods import Pod
from reslice.model.reasons import Reason
from reslice.planning.bitsets import NodeMask
from reslice.planning.demand import Entry
from reslice.planning.gpus.fitting import fit, taking
from reslice.planning.gpus.gpuinfo import TROUBLED, needs_carving
from reslice.planning.index import mask_of
from reslice.planning.nodes.choices import Choice, choice_on, idle_choice
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.retries import LONGEST_PAUSE_OF_GANG, RETRY, Attempts
from reslice.planning.scoring import cheapest
from reslice.planning.state import CycleState

ROUND_SECONDS = int(RETRY[Reason.SLICE_NOT_TAKEN].cap)
"""After a whole round of waiting, a pod has one attempt a round in which it spares no other
profile: the pods ahead may never be bound. Rounds go by the clock, so a gang's pods go at once."""

_Spared = Callable[[Pod], bool]


class NextAttempt:
    def __init__(self, state: CycleState, entry: Entry, attempts: Attempts) -> None:
        self._state, self._entry, self._pod = state, entry, entry.pod
        self._declined = self._named(attempts.declined_nodes, -1)
        unclaimed = (self._sparing(node, lambda _: True) for node in self._declined)
        self._supplied = [node for node in unclaimed if idle_choice(node, self._pod, {})[1]]
        """The declined nodes that have idle devices for it, beside those of the pods ahead."""
        self._live = state.live_nodes_for(entry)
        self._home = next((node.name for node in self._supplied if node.is_in(self._live)), None)
        since = max(attempts.last_expiry, entry.pod.created + ROUND_SECONDS)
        self._has_free_attempt = attempts.count == 1 or since < _round(state.now)
        is_due = attempts.pause < ROUND_SECONDS and state.now >= attempts.retry_at
        self._may_displace_warm = self._has_free_attempt or is_due
        if attempts.reason is Reason.SLICE_NOT_TAKEN and not self._home:
            # The long pauses are for trying further nodes, and not for the pod's only slice.
            attempts = replace(attempts, longest_pause=LONGEST_PAUSE_OF_GANG)
        self.attempts = attempts

    def choose(self, among: NodeMask) -> Choice | None:
        """After a pause, tries new places first, and carves in an old one if the slice is gone.

        A failed carve is no reason to leave a sound place unused, even during the pause.
        """
        attempts, now = self.attempts, self._state.now
        has_failed = attempts.reason is Reason.CARVE_FAILED
        if now < attempts.retry_at:
            untried = self._untried(among, lambda _: False) if has_failed else None
            return untried if untried and untried.cost < TROUBLED else None
        choice = self._anywhere(among, lambda _: not has_failed)
        if not choice and self._has_free_attempt:
            return self._anywhere(among, lambda other: other.slices == self._pod.slices)
        if choice and not self._may_displace_warm and _displaces_warm(choice):
            return None
        return choice

    def waits(self) -> bool:
        """Whether it waits for its scheduler or its turn, and not for lack of room."""
        state, nodes = self._state, self._live
        if not self._home and state.nodes.best(self._entry, nodes):
            state.reviews.append(_round(state.now) + ROUND_SECONDS)
            return True
        choices = (self._choice_on(node) for node in self._declined if node.is_in(nodes))
        return any(choice and not needs_carving(choice.cost) for choice in choices)

    def tell(self) -> None:
        """Has the pod wait, and count on its idle devices."""
        state = self._state
        if self._home:
            state.counting_on.setdefault(self._home, []).append(self._pod)
        state.mark_waiting(self._entry, self.attempts.reason, str(self.attempts))

    def _anywhere(self, among: NodeMask, spared: _Spared) -> Choice | None:
        return self._untried(among, spared) or self._best(among & ~mask_of(self._supplied), spared)

    def _untried(self, among: NodeMask, spared: _Spared) -> Choice | None:
        failed_gpus = self.attempts.failed_gpus
        failed = self._named({name for name, _ in failed_gpus}, among & ~mask_of(self._declined))
        choices = [self._best(among & ~mask_of([*failed, *self._declined]), spared)]
        for node in (self._sparing(node, spared) for node in failed):
            sound = {i: gpu for i, gpu in node.gpus.items() if (node.name, i) not in failed_gpus}
            choices.append(self._choice_on(node._replace(gpus=sound)))
        return cheapest(choices)

    def _best(self, among: NodeMask, spared: _Spared) -> Choice | None:
        state = self._state
        claimed = self._named(state.counting_on.keys(), among)
        choices = [self._choice_on(self._sparing(node, spared)) for node in claimed]
        return cheapest([state.nodes.best(self._entry, among & ~mask_of(claimed)), *choices])

    def _sparing(self, node: NodeInfo, spared: _Spared) -> NodeInfo:
        """Returns the node with the devices taken that these pods count on."""
        for pod in filter(spared, self._state.counting_on.get(node.name, ())):
            choice, _ = idle_choice(node, pod, {})
            node = node.assume(choice.slices, choice.grants)
        return node

    def _choice_on(self, node: NodeInfo) -> Choice | None:
        return choice_on(node, self._pod.slices, self._pod.memory_request)

    def _named(self, names: Set[str], among: NodeMask) -> list[NodeInfo]:
        nodes = map(self._state.nodes.get, sorted(names))
        return [node for node in nodes if node and node.is_in(among)]


def _round(now: float) -> float:
    return now - now % ROUND_SECONDS


def _displaces_warm(choice: Choice) -> bool:
    """`keepReady` would take the room back, and the two would carve in turns for ever."""
    gpus, ready = choice.node.gpus, choice.node.observed.policy.spec.keep_ready
    return bool(ready and fit(gpus, ready) and not fit(taking(gpus, choice.slices), ready))
