"""`plan(snapshot)`: which pod gets which slices, and what must be carved for that."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from reslice.model.annotations import Reservation, Spec, spec_patch
from reslice.model.layouts import Slice
from reslice.model.pods import Pod
from reslice.model.text import counted, listed
from reslice.planning.filters import objection
from reslice.planning.fitting import Fit, Spaces, fit
from reslice.planning.ownership import claimants
from reslice.planning.progress import answer_due, in_flight
from reslice.planning.reasons import explain, request_text
from reslice.planning.setbacks import after_lapse, retry_at
from reslice.planning.sites import Site
from reslice.planning.snapshot import Placement, Plan, Reason, Setback, Snapshot, Waiting

RESERVATION_SECONDS = 20
RENEW_BELOW_SECONDS = 12
"""While a carve lasts, its pod keeps more time than the scheduler's longest back-off of 10 s."""
VERDICT_SECONDS = 3
"""How long the scheduler gets to find a new pod a slice that exists, on any node."""


def plan(snapshot: Snapshot) -> Plan:
    draft = _Draft(snapshot)
    queue = sorted(
        (pod for pod in snapshot.pods if pod.waits_for_slices),
        key=lambda pod: (-pod.priority, pod.created, pod.key),
    )
    # What is promised or under way comes first, whatever its priority.
    queue = draft.count_bound_pods(queue)
    queue = [pod for pod in queue if not draft.honour_nomination(pod)]
    queue = [pod for pod in queue if not draft.resume_reservation(pod)]
    queue = [pod for pod in queue if not draft.leave_to_scheduler(pod)]
    for pod in queue:
        draft.serve(pod)
    for site in draft.available:
        site.keep_ready()
    return draft.finish()


class _Draft:
    """A plan in the making. Each step returns True for a pod that it has dealt with."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.now = snapshot.now
        bound: dict[str, list[Pod]] = {}
        for pod in snapshot.pods:
            if pod.node and not pod.finished and not pod.placeholder:
                bound.setdefault(pod.node, []).append(pod)
        self.sites = {
            node.name: Site(node, policies[0], snapshot.table, self.now, bound.get(node.name, ()))
            for node in sorted(snapshot.nodes, key=lambda node: node.name)
            if (policies := claimants(node, snapshot.policies))
        }
        self.available = [site for site in self.sites.values() if not site.outage]
        self.live = [site for site in self.available if not site.policy.spec.dry_run]
        self.rehearsals = [site for site in self.available if site.policy.spec.dry_run]
        self.reserved = {
            reservation.uid: (site, reservation)
            for site in self.sites.values()
            if not site.policy.spec.dry_run
            for reservation in site.node.spec.reservations
        }
        self.placements: list[Placement] = []
        self.waiting: list[Waiting] = []
        self.setbacks: dict[str, Setback] = {}
        self.reviews = [due for site in self.live if (due := answer_due(site.node))]
        self.unplaceable: dict[Hashable, Waiting] = {}

    def count_bound_pods(self, queue: Sequence[Pod]) -> list[Pod]:
        for pod in queue:
            if pod.uid in self.snapshot.setbacks:
                self.setbacks[pod.uid] = self.snapshot.setbacks[pod.uid]
        still_waiting = [pod for pod in queue if not self._holds_already(pod)]
        for site in self.available:
            site.claim_for_bound_pods()
        return still_waiting

    def _holds_already(self, pod: Pod) -> bool:
        """The agent's word that a pod holds its slices can outrun the pod's own update.

        The reservation stays, or the next plan would carve for the pod again. It also bounds the
        wait where the holder is an earlier pod of the same name.
        """
        if pod.uid not in self.reserved:
            return False
        site, reservation = self.reserved[pod.uid]
        if reservation.until <= self.now or all(pod.key != key for _, key in site.holders()):
            return False
        site.bind(pod)
        site.reservations.append(reservation)
        self.reviews.append(reservation.until)
        return True

    def honour_nomination(self, pod: Pod) -> bool:
        """Keep the slices that a pod awaits on the node where the scheduler makes room for it."""
        site = self.sites.get(pod.nominated_node or "")
        reserved_at, _ = self.reserved.get(pod.uid, (None, None))
        if site is None or site.outage or pod.nominated_by_us or site is reserved_at:
            return False
        slices = site.idle_slices(pod.slices, {})
        leaving = sum(other.terminating and other.priority < pod.priority for other in site.bound)
        if not leaving and len(slices) < sum(pod.slices.values()):
            return False
        site.claim(slices)
        site.spare.subtract(pod.requests)
        if leaving:
            message = (
                f"The scheduler is making room for {request_text(pod)} on node {site.node.name}, "
                f"where {counted(leaving, 'pod')} must first end."
            )
            self.waiting.append(Waiting(pod, Reason.PREEMPTING, message))
        else:
            carving = not all(map(site.exists, slices))
            self.placements.append(Placement(pod, site.node.name, tuple(slices), carving))
        return True

    def resume_reservation(self, pod: Pod) -> bool:
        if pod.uid not in self.reserved:
            return False
        site, reservation = self.reserved[pod.uid]
        until = reservation.until
        if until <= self.now:
            self.setbacks[pod.uid] = after_lapse(self.setbacks.get(pod.uid), reservation, site)
        if until <= self.now or site.outage:
            return False
        # The scheduler may have given the very slices to another pod. Any like them will do.
        meant = {piece: False for r in site.node.spec.reservations for piece in r.slices}
        slices = site.idle_slices(pod.slices, meant | dict.fromkeys(reservation.slices, True))
        if len(slices) < sum(pod.slices.values()) or objection(pod, site.node, site.spare):
            return False
        if in_flight(site.node) and not all(map(site.exists, slices)):
            if until - self.now <= RENEW_BELOW_SECONDS:
                until = self._new_expiry()
            self.reviews.append(until - RENEW_BELOW_SECONDS)
        site.claim(slices)
        self._reserve(pod, site, sorted(slices), min(until, self._new_expiry()))
        return True

    def leave_to_scheduler(self, pod: Pod) -> bool:
        """A new pod that the scheduler has not refused may be on its way to a free slice."""
        if pod.refused or self.now >= pod.created + VERDICT_SECONDS:
            return False
        self.reviews.append(int(pod.created) + VERDICT_SECONDS)
        found = self._best(pod, [(site, _frozen(site.spaces)) for site in self.live])
        if found and all(map(found[0].exists, found[1].slices)):
            site, chosen = found
            site.accept(chosen)
            site.spare.subtract(pod.requests)
            self.placements.append(Placement(pod, site.node.name, chosen.slices, carving=False))
        return True

    def serve(self, pod: Pod) -> None:
        if setback := self.setbacks.get(pod.uid):
            self._serve_again(pod, setback)
            return
        # Room only shrinks within a plan, so a pod like one that found none finds none.
        kind = (pod.namespace, pod.constraints, *sorted(pod.requests.items()))
        if kind not in self.unplaceable:
            if self._place_anywhere(pod) or self._rehearse(pod):
                return
            sites = list(self.sites.values())
            self.unplaceable[kind] = explain(pod, sites, len(self.snapshot.policies))
        self.waiting.append(replace(self.unplaceable[kind], pod=pod))

    def _place_anywhere(self, pod: Pod) -> bool:
        """A GPU that reports an error is used only if no other will do."""
        return self._place(pod, [(site, _sound(site)) for site in self.live]) or self._place(
            pod, [(site, site.spaces) for site in self.live if site.gpu_problems]
        )

    def _serve_again(self, pod: Pod, setback: Setback) -> None:
        """After a pause, try new places first. Carve in an old one only if the slice is gone."""
        waiting = Waiting(pod, setback.reason, setback.message)
        if self.now < retry_at(setback):
            self.reviews.append(retry_at(setback))
            self.waiting.append(waiting)
            return
        declined = [site for site in self.live if site.node.name in setback.declined_nodes]
        stocked = [site for site in declined if fit(_frozen(site.spaces), pod.slices)]
        untried = [(site, _untried(site, setback)) for site in self.live if site not in declined]
        tried = [(site, site.spaces) for site in self.live if site not in stocked]
        if not (self._place(pod, untried) or self._place(pod, tried) or self._rehearse(pod)):
            sites = list(self.sites.values())
            policies = len(self.snapshot.policies)
            self.waiting.append(waiting if stocked else explain(pod, sites, policies))

    def _best(self, pod: Pod, choices: Iterable[tuple[Site, Spaces]]) -> tuple[Site, Fit] | None:
        fits = (
            (site, found)
            for site, spaces in choices
            if not objection(pod, site.node, site.spare) and (found := fit(spaces, pod.slices))
        )
        return min(fits, key=lambda choice: choice[1].cost, default=None)

    def _place(self, pod: Pod, choices: Iterable[tuple[Site, Spaces]]) -> bool:
        if (found := self._best(pod, choices)) is None:
            return False
        site, chosen = found
        site.accept(chosen)
        self._reserve(pod, site, sorted(chosen.slices), self._new_expiry())
        return True

    def _rehearse(self, pod: Pod) -> bool:
        if (found := self._best(pod, [(site, site.spaces) for site in self.rehearsals])) is None:
            return False
        site, chosen = found
        site.accept(chosen)
        site.spare.subtract(pod.requests)
        message = (
            f"Policy {site.policy.name} is a dry run. Otherwise the pod would get "
            f"{listed(chosen.slices)} of node {site.node.name}, at the cost of "
            f"{counted(chosen.cost.destroyed, 'idle slice')}."
        )
        self.waiting.append(Waiting(pod, Reason.DRY_RUN, message))
        return True

    def _reserve(self, pod: Pod, site: Site, slices: Sequence[Slice], until: int) -> None:
        reservation = Reservation(pod=pod.key, uid=pod.uid, slices=tuple(slices), until=until)
        site.reservations.append(reservation)
        site.spare.subtract(pod.requests)
        carving = not all(map(site.exists, slices))
        self.placements.append(Placement(pod, site.node.name, tuple(slices), carving))
        self.reviews.append(until)

    def _new_expiry(self) -> int:
        return int(self.now) + RESERVATION_SECONDS

    def finish(self) -> Plan:
        specs = {}
        for node in self.snapshot.nodes:
            site = self.sites.get(node.name)
            managed = site and not site.policy.spec.dry_run
            spec = site.spec() if site and managed else Spec(node.spec.plan)
            if spec_patch(node.annotations, spec):
                specs[node.name] = spec
        return Plan(
            placements=tuple(self.placements),
            waiting=tuple(self.waiting),
            changes=tuple(change for site in self.live for change in site.changes()),
            rehearsed=tuple(change for site in self.rehearsals for change in site.changes()),
            specs=specs,
            problems={name: site.problems() for name, site in self.sites.items()},
            setbacks=self.setbacks,
            review_at=min((at for at in self.reviews if at > self.now), default=None),
        )


def _frozen(spaces: Spaces) -> Spaces:
    return tuple(space._replace(carvable=False) for space in spaces)


def _sound(site: Site) -> Spaces:
    return tuple(space for space in site.spaces if space.gpu not in site.gpu_problems)


def _untried(site: Site, setback: Setback) -> Spaces:
    return tuple(s for s in site.spaces if (site.node.name, s.gpu) not in setback.failed_gpus)
