"""A plan in the making."""

from collections.abc import Iterable, Sequence

from reslice.model.layouts import Slice
from reslice.model.pods import Pod
from reslice.model.reservations import Reservation
from reslice.planning.decisions import Hold, Placement, Waiting
from reslice.planning.nodes.sites import Site
from reslice.planning.placing.board import Board
from reslice.planning.placing.choices import Choice
from reslice.planning.setbacks import Lapses, Scouting, Theft
from reslice.planning.sharing.grants import ShareGrant

RESERVATION_SECONDS = 20
SEARCH_STEPS = 1600
"""For a whole plan. Each priority, from the top, may use half of what is left."""


class Draft:
    def __init__(self, board: Board, now: float) -> None:
        self.board = board
        self.now = now
        self.new_expiry = int(now) + RESERVATION_SECONDS
        """Of a reservation made now. It also caps stored ones, in case the clock was set back."""
        self.search_steps = SEARCH_STEPS
        self.placements: list[Placement] = []
        self.holds: list[Hold] = []
        self.told: list[Waiting] = []
        """Pods that wait for a reason of their own, rather than for lack of a place."""
        self.lapses: dict[str, Lapses] = {}
        """By pod UID."""
        self.thefts: dict[str, Theft] = {}
        self.failing: dict[str, tuple[Site, Reservation]] = {}
        """By pod UID, reservations whose carve keeps failing."""
        self.seated: dict[str, list[Pod]] = {}
        """By node, pods that seem to wait, although its agent counts their shares as used."""
        self.scouting: Scouting | None = None
        self.reviews: list[float] = []
        """Times at which the plan may change with nothing else happening."""

    def commit(self, pod: Pod, choice: Choice) -> None:
        """Takes the place off the board, and reserves it for the pod."""
        site, (_, slices), portions = choice
        self.board.place(pod, site, slices, portions)
        self.reserve(pod, site, slices, self.new_expiry, portions)

    def reserve(
        self,
        pod: Pod,
        site: Site,
        slices: Iterable[Slice],
        until: int,
        portions: Sequence[ShareGrant] = (),
    ) -> None:
        """Spares are reserved with the pod's own slices, so that it shares their fate."""
        ordered = tuple(sorted(slices))
        if pod.uid in self.failing:
            before, old = self.failing[pod.uid]
            # With nowhere better to go, the attempt runs its course.
            until = min(until, old.until) if (before, old.slices) == (site, ordered) else until
        self.record(
            site, Reservation(pod.key, pod.uid, ordered, until, assigned=bool(pod.memory_request))
        )
        missing = [piece.gpu for piece in ordered if not site.survey.exists(piece)]
        trouble = next(filter(None, map(site.survey.gpu_problems.get, missing)), None)
        shares = tuple(portion for portion in portions if not portion.spare) if portions else ()
        own = _without_spares(pod, site, ordered, shares) if site.survey.owed else ordered
        self.placements.append(Placement(pod, site.name, own, bool(missing), trouble, shares))

    def expect(self, pod: Pod, choice: Choice) -> None:
        """The pod will get what exists, with no help from us."""
        site, (_, slices), portions = choice
        self.board.place(pod, site, slices, portions)
        shares = tuple(portion for portion in portions if not portion.spare)
        self.placements.append(Placement(pod, site.name, slices, False, None, shares))

    def hold(self, pod: Pod, site: Site, reservation: Reservation) -> None:
        self.record(site, reservation)
        self.board.filters.assume_claims(pod)
        self.holds.append(Hold(pod, site.name, reservation.slices, reservation.until))

    def record(self, site: Site, reservation: Reservation) -> None:
        """For the node's spec. A stored reservation ends unless each plan records it again."""
        site.reservations += (reservation,)
        self.reviews.append(reservation.until)


def _without_spares(
    pod: Pod, site: Site, slices: tuple[Slice, ...], shares: Sequence[ShareGrant]
) -> tuple[Slice, ...]:
    own = (
        piece
        for profile, count in pod.slices.items()
        if profile not in site.pool.kinds
        for piece in [s for s in slices if site.pool.device(s).kind == profile][-count:]
    )
    return tuple(sorted([*own, *(portion.place for portion in shares)]))
