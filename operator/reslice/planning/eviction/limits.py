"""What bounds evictions: disruption budgets, and the rate."""

from collections import Counter
from collections.abc import Iterable, Sequence

from reslice.model.budgets import Budget
from reslice.model.pods import Pod
from reslice.model.reservations import Reservation
from reslice.model.selectors import selects
from reslice.model.text import counted, time_of_day
from reslice.planning.nodes.sites import Site
from reslice.planning.placing.draft import Draft

WINDOW_SECONDS = 60
SETS_PER_WINDOW = 5
NODES_PER_SET = 50
"""A large cluster gets one set in each window for so many nodes."""
SETS_PER_POD = 3

_PREFIX = "eviction:"


class Allowance:
    """What the disruption budgets have left. The API server judges only one pod at a time."""

    def __init__(self, budgets: Iterable[Budget]) -> None:
        self._by_namespace: dict[str, list[Budget]] = {}
        for budget in budgets:
            self._by_namespace.setdefault(budget.namespace, []).append(budget)
        self._by_pod: dict[str, list[Budget]] = {}
        self._spent: Counter[tuple[str, str]] = Counter()
        self.refusals = 0
        """How often it has not covered a set."""

    def covers(self, victims: Iterable[Pod]) -> bool:
        is_covered = self._covers(victims)
        self.refusals += not is_covered
        return is_covered

    def _covers(self, victims: Iterable[Pod]) -> bool:
        if not self._by_namespace:
            return True
        asked: Counter[tuple[str, str]] = Counter()
        for pod in victims:
            budgets = self._of(pod)
            if len(budgets) > 1:  # The Eviction API refuses such a pod.
                return False
            for budget in budgets:
                key = budget.namespace, budget.name
                asked[key] += 1
                if asked[key] + self._spent[key] > budget.allowed:
                    return False
        return True

    def spend(self, victims: Iterable[Pod], times: int = 1) -> None:
        for budget in (budget for pod in victims for budget in self._of(pod)):
            self._spent[budget.namespace, budget.name] += times

    def _of(self, pod: Pod) -> Sequence[Budget]:
        if pod.terminating:
            return ()
        if pod.uid not in self._by_pod:
            self._by_pod[pod.uid] = [
                budget
                for budget in self._by_namespace.get(pod.namespace, ())
                if budget.selector is not None and selects(budget.selector, pod.labels)
            ]
        return self._by_pod[pod.uid]


class Pace:
    """Each set leaves a receipt among its node's reservations, so the rate outlasts the planner.

    A receipt counts against the rate until it expires. One with `failures` set also counts
    against its pod, and stays while that waits.
    """

    def __init__(self, draft: Draft, waiting: Iterable[Pod]) -> None:
        stored = [
            (site, reservation)
            for site in draft.board.sites
            for reservation in site.survey.node.spec.reservations
            if not reservation.pod and reservation.uid.startswith(_PREFIX)
        ]
        uids = {pod.uid for pod in waiting} if stored else set()
        self._draft, self._now = draft, draft.now
        self._expiry = int(draft.now) + WINDOW_SECONDS
        self._most = max(SETS_PER_WINDOW, len(draft.board.sites) // NODES_PER_SET)
        self._receipts: dict[str, list[tuple[Site, Reservation]]] = {}
        """By pod UID."""
        for site, receipt in stored:
            uid = receipt.uid.removeprefix(_PREFIX)
            if receipt.until > draft.now or (receipt.failures and uid in uids):
                # The clock may have been set back since.
                current = receipt._replace(until=min(receipt.until, self._expiry))
                self._receipts.setdefault(uid, []).append((site, current))
        self._recent = sum(r.until > draft.now for own in self._receipts.values() for _, r in own)

    @property
    def objection(self) -> str | None:
        if self._recent < self._most:
            return None
        return f"the cluster has had its {counted(self._most, 'set')} of evictions for this minute"

    def objection_to(self, pod: Pod) -> str | None:
        own = [receipt for _, receipt in self._receipts.get(pod.uid, ()) if receipt.failures]
        if len(own) >= SETS_PER_POD:
            return f"pods have been evicted for it {len(own)} times already"
        if (again := max((receipt.until for receipt in own), default=0)) > self._now:
            return f"pods were just evicted for it, and no others are before {time_of_day(again)}"
        return None

    def count(self, pod: Pod, site: Site) -> None:
        receipt = Reservation("", f"{_PREFIX}{pod.uid}", (), self._expiry, failures=1)
        self._receipts.setdefault(pod.uid, []).append((site, receipt))
        self._recent += 1

    def refund(self, pod: Pod) -> None:
        """Its latest set has ended with nobody evicted."""
        own = self._receipts.get(pod.uid, [])
        if charged := [entry for entry in own if entry[1].failures]:
            site, latest = max(charged, key=lambda entry: entry[1].until)
            own.remove((site, latest))
            if latest.until > self._now:
                own.append((site, latest._replace(failures=0)))

    def store(self) -> None:
        for own in self._receipts.values():
            for site, receipt in own:
                self._draft.record(site, receipt)
