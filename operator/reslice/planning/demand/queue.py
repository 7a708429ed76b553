"""The entries of a plan, in turn. The next plan's queue is made from what has changed."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter

from reslice.planning.demand import Entry, Gang
from reslice.planning.demand.groups import Groups, regrouped

_TURN = attrgetter("turn")
_FEW = 64
"""Up to so many changes are made one by one. For more, sorting anew is faster."""


class Queue(Mapping[str, Entry]):
    """By key. It is never changed, since an earlier plan may still be explained."""

    def __init__(self) -> None:
        self._by_key: dict[str, Entry] = {}
        self.in_turn: Sequence[Entry] = ()
        self.in_motion: Mapping[str, Entry] = {}
        """The entries that the scheduler may be about to bind."""
        self.gated: Groups = {}
        """Those that have our gate."""
        self.ungated: Groups = {}
        self._ungated_by_kind = Counter[tuple[str, bool]]()
        """How many want each kind of device, by whether they have a scheduler of their own."""

    def updated(self, removed: Iterable[str], added: Sequence[Entry]) -> "Queue":
        gone = [self._by_key[key] for key in removed]
        if not (gone or added):
            return self
        queue, in_turn, in_motion = Queue(), list(self.in_turn), dict(self.in_motion)
        by_key = self._by_key.copy()
        for entry in gone:
            del by_key[entry.key]
            in_motion.pop(entry.key, None)
        by_key |= {entry.key: entry for entry in added}
        in_motion |= {entry.key: entry for entry in added if _is_in_motion(entry)}
        if len(gone) + len(added) > _FEW:
            in_turn = sorted(by_key.values(), key=_TURN)
        else:
            for entry in gone:
                del in_turn[bisect_left(in_turn, entry.turn, key=_TURN)]
            for entry in added:
                insort(in_turn, entry, key=_TURN)
        queue._by_key, queue.in_turn, queue.in_motion = by_key, in_turn, in_motion
        queue.gated = regrouped(self.gated, _gated(gone, True), _gated(added, True))
        queue.ungated = regrouped(self.ungated, _gated(gone, False), _gated(added, False))
        queue._ungated_by_kind = self._ungated_by_kind + _by_kind(added) - _by_kind(gone)
        return queue

    def is_contested(self, kind: str) -> bool:
        """Whether two schedulers may each have a pod without a gate for such a device."""
        others, default = self._ungated_by_kind[kind, True], self._ungated_by_kind[kind, False]
        return others > 0 and others + default > 1

    def tiers(self, gang_of: Mapping[str, Gang]) -> Iterator[Sequence[Entry]]:
        """Yields the entries of each priority, the highest first, with one for each gang."""
        start, in_turn = 0, self.in_turn
        if gang_of:
            gangs = [self.of_gang(gang) for key, gang in gang_of.items() if key == gang.key]
            in_turn = sorted([e for e in in_turn if e.key not in gang_of] + gangs, key=_TURN)
        while start < len(in_turn):
            end = bisect_left(in_turn, (in_turn[start].turn[0] + 1,), start, key=_TURN)
            yield in_turn[start:end]
            start = end

    def of_gang(self, gang: Gang) -> Entry:
        return self._by_key[gang.key]._replace(turn=gang.turn, gang=gang)

    def __getitem__(self, key: str) -> Entry:
        return self._by_key[key]

    def __contains__(self, key: object) -> bool:
        return key in self._by_key

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_key)

    def __len__(self) -> int:
        return len(self._by_key)


def _is_in_motion(entry: Entry) -> bool:
    pod = entry.pod
    is_untried = not (pod.unschedulable or pod.has_our_gate)
    return is_untried or bool(pod.nominated_node or pod.assignment)


def _by_kind(entries: Iterable[Entry]) -> Counter[tuple[str, bool]]:
    pods = [entry.pod for entry in _gated(entries, False)]
    return Counter([(kind, pod.has_own_scheduler) for pod in pods for kind in pod.slices])


def _gated(entries: Iterable[Entry], has_our_gate: bool) -> list[Entry]:
    """No scheduler or autoscaler sees a pod that has yet to be made, so it is neither."""
    return [e for e in entries if e.pod.has_our_gate == has_our_gate and not e.pod.is_expected]
