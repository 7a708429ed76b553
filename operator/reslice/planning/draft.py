"""A plan in the making."""

from collections.abc import Iterable

from reslice.model.annotations import Reservation
from reslice.model.layouts import Slice
from reslice.model.pods import Pod
from reslice.planning.board import Board
from reslice.planning.sites import Site
from reslice.planning.snapshot import Hold, Lapses, Placement, Theft, Waiting

RESERVATION_SECONDS = 20
SEARCH_STEPS = 1600
"""For a whole plan. Each priority, from the top, may use half of what is left."""


class Draft:
    def __init__(self, board: Board, now: float) -> None:
        self.board = board
        self.now = now
        self.new_expiry = int(now) + RESERVATION_SECONDS
        self.search_steps = SEARCH_STEPS
        self.placements: list[Placement] = []
        self.holds: list[Hold] = []
        self.told: list[Waiting] = []
        """Pods that wait for a reason of their own, rather than for lack of a place."""
        self.setbacks: dict[str, Lapses] = {}
        self.thefts: dict[str, Theft] = {}
        self.failing: dict[str, tuple[Site, Reservation]] = {}
        """By pod UID, reservations whose carve keeps failing."""
        self.reviews: list[float] = []

    def reserve(self, pod: Pod, site: Site, slices: Iterable[Slice], until: int) -> None:
        """Spares are reserved with the pod's own slices, so that it shares their fate."""
        ordered = tuple(sorted(slices))
        if pod.uid in self.failing:
            before, old = self.failing[pod.uid]
            # With nowhere better to go, the attempt runs its course.
            until = min(until, old.until) if (before, old.slices) == (site, ordered) else until
        self.record(site, Reservation(pod.key, pod.uid, ordered, until))
        missing = [piece.gpu for piece in ordered if not site.survey.exists(piece)]
        trouble = next(filter(None, map(site.survey.gpu_problems.get, missing)), None)
        own = _without_spares(pod, ordered) if site.survey.owed else ordered
        self.placements.append(Placement(pod, site.name, own, bool(missing), trouble))

    def hold(self, pod: Pod, site: Site, reservation: Reservation) -> None:
        self.record(site, reservation)
        self.holds.append(Hold(pod, site.name, reservation.slices, reservation.until))

    def record(self, site: Site, reservation: Reservation) -> None:
        site.reservations += (reservation,)
        self.reviews.append(reservation.until)


def _without_spares(pod: Pod, slices: tuple[Slice, ...]) -> tuple[Slice, ...]:
    own = (
        piece
        for profile, count in pod.slices.items()
        for piece in [s for s in slices if s.instance.profile == profile][-count:]
    )
    return tuple(sorted(own))
