"""Finds the next place for a pod whose reservation has expired.

The scheduler may leave a slice unused because its pod is in a gang that we do not know of. So each
such pod counts on idle devices of its own, in queue order. The first gang in line then comes to
have all that it needs, since the pods behind it carve around those devices.
"""

from collections.abc import Iterator, Set
from dataclasses import replace
from enum import Enum, auto
from itertools import islice

from reslice.model.reasons import Reason
from reslice.planning.bitsets import NodeMask
from reslice.planning.demand import Entry
from reslice.planning.demand.warm import with_warm_slices
from reslice.planning.gpus.fitting import taking
from reslice.planning.gpus.gpuinfo import TROUBLED, needs_carving
from reslice.planning.index import mask_of
from reslice.planning.nodes.choices import Choice, choice_on, idle_choice
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.preemption.clearing import vacating
from reslice.planning.retries import LONGEST_PAUSE_OF_GANG, RETRY, Attempts
from reslice.planning.scoring import cheapest
from reslice.planning.state import CycleState

ROUND_SECONDS = int(RETRY[Reason.SLICE_NOT_TAKEN].cap)
"""After a whole round of waiting, a pod has one attempt a round in which it spares no other
profile: the pods ahead may never be bound. Rounds go by the clock, so a gang's pods go at once."""

_NODES_COMPARED = 8


class _Spared(Enum):
    """Which of the pods ahead keep the devices that they count on."""

    NONE = auto()
    ALIKE = auto()
    ALL = auto()


class NextAttempt:
    def __init__(self, state: CycleState, entry: Entry, attempts: Attempts) -> None:
        self._state, self._entry, self._pod = state, entry, entry.pod
        self._declined = self._named(attempts.declined_nodes, -1)
        beside_others = (self._sparing(node, _Spared.ALL) for node in self._declined)
        self._supplied = [node for node in beside_others if idle_choice(node, self._pod, {})[1]]
        """The declined nodes that have idle devices for it, beside those of the pods ahead."""
        self._live = state.live_nodes_for(entry)
        self._home = next((node for node in self._supplied if node.is_in(self._live)), None)
        self._could_have_one = not self._home and bool(state.nodes.best(entry, self._live))

        since = max(attempts.last_expiry, entry.pod.created + ROUND_SECONDS)
        self._has_free_attempt = attempts.count == 1 or since < _round(state.now)
        is_due = attempts.pause < ROUND_SECONDS and state.now >= attempts.retry_at
        is_declined = attempts.reason is Reason.SLICE_NOT_TAKEN
        is_hurried = is_declined and self._could_have_one
        self._spares_warm = is_hurried and not (self._has_free_attempt or is_due)
        # The long pauses are for trying further nodes, and not for the pod's only slice.
        self.attempts = (
            replace(attempts, longest_pause=LONGEST_PAUSE_OF_GANG) if is_hurried else attempts
        )

    def choose(self, among: NodeMask) -> Choice | None:
        """After a pause, tries new places first, and carves in an old one if the slice is gone.

        A failed carve is no reason to leave a sound place unused, even during the pause.
        """
        among &= self._state.nodes.with_room(self._entry.demand)
        has_failed = self.attempts.reason is Reason.CARVE_FAILED
        if self._state.now < self.attempts.retry_at:
            untried = self._untried(among, _Spared.NONE) if has_failed else None
            return untried if untried and untried.cost < TROUBLED else None
        choice = self._anywhere(among, _Spared.NONE if has_failed else _Spared.ALL)
        return choice or (self._anywhere(among, _Spared.ALIKE) if self._has_free_attempt else None)

    def waits(self) -> bool:
        """Whether it waits for its scheduler or its turn, and not for lack of room."""
        if self._could_have_one:
            self._state.reviews.append(_round(self._state.now) + ROUND_SECONDS)
        return self._could_have_one or self._home is not None

    def tell(self) -> None:
        """Has the pod wait, and count on its idle devices."""
        counted_on = self._state.counted_on
        if self._home:
            counted_on.pods.setdefault(self._home.name, []).append(self._pod)
            counted_on.nodes |= mask_of([self._home])
        self._state.mark_waiting(self._entry, self.attempts.reason, str(self.attempts))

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
        shared = state.counted_on.nodes
        choices: list[Choice | None] = [
            *islice(self._beside(among & shared, spared), _NODES_COMPARED)
        ]
        among &= ~shared
        for _ in range(_NODES_COMPARED):
            if not (choice := state.nodes.best(self._entry, among)) or self._will_do(choice):
                return cheapest([choice, *choices])
            among &= ~mask_of([choice.node])
        return cheapest(choices)

    def _beside(self, among: NodeMask, spared: _Spared) -> Iterator[Choice]:
        """Yields places on nodes that other pods count on. Like pods skip those that had none."""
        full, like = self._state.counted_on.full, (self._entry.demand, spared, self._spares_warm)
        for node in self._state.nodes.among(among & ~full.get(like, 0)):
            if choice := self._choice_on(self._sparing(node, spared)):
                yield choice
            else:
                full[like] = full.get(like, 0) | mask_of([node])

    def _sparing(self, node: NodeInfo, spared: _Spared) -> NodeInfo:
        """Returns the node with the devices taken that these pods count on."""
        for pod in self._state.counted_on.pods.get(node.name, ()):
            if spared is _Spared.ALL or (
                spared is _Spared.ALIKE and pod.slices == self._pod.slices
            ):
                choice, _ = idle_choice(node, pod, {})
                node = node.assume(choice.slices, choice.grants)
        return node

    def _choice_on(self, node: NodeInfo) -> Choice | None:
        choice = choice_on(node, self._pod.slices, self._pod.restriction)
        return choice if choice and self._will_do(choice) else None

    def _will_do(self, choice: Choice) -> bool:
        """Not if `keepReady` would take the room back: the two would carve in turns for ever."""
        if not (self._spares_warm and needs_carving(choice.cost)):
            return True
        node = self._state.nodes[choice.node.name]
        idle = vacating(taking(node.gpus, choice.slices), choice.slices)
        after = with_warm_slices(node.observed, idle, may_switch=True)
        return all(instance in after[gpu].layout for gpu, instance in choice.slices)

    def _named(self, names: Set[str], among: NodeMask) -> list[NodeInfo]:
        nodes = map(self._state.nodes.get, sorted(names))
        return [node for node in nodes if node and node.is_in(among)]


def _round(now: float) -> float:
    return now - now % ROUND_SECONDS
