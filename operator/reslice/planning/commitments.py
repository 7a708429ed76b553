"""What is promised or under way. It is honoured first, whatever the priorities."""

from collections.abc import Mapping

from reslice.model.annotations import Reservation
from reslice.model.pods import Pod
from reslice.model.text import counted
from reslice.planning.draft import Draft
from reslice.planning.progress import in_flight
from reslice.planning.reasons import request_text
from reslice.planning.setbacks import after_lapse
from reslice.planning.sites import Site
from reslice.planning.snapshot import Placement, Reason, Theft, Waiting, theft_key
from reslice.planning.spaces import CREATED

RENEW_BELOW_SECONDS = 12
"""While a carve lasts, its pod keeps more time than the scheduler's longest back-off of 10 s."""
VERDICT_SECONDS = 3
"""How long the scheduler gets to find a new pod a slice that exists, on any node."""


def honour(
    draft: Draft, pods: list[Pod], reserved: Mapping[str, tuple[Site, Reservation]]
) -> list[Pod]:
    """Returns the pods that still have to be served."""
    pods = [pod for pod in pods if not _honour_nomination(draft, pod, reserved.get(pod.uid))]
    pods = [p for p in pods if not (p.uid in reserved and _resume(draft, p, *reserved[p.uid]))]
    return [pod for pod in pods if not _leave_to_scheduler(draft, pod)]


def _honour_nomination(draft: Draft, pod: Pod, reserved: tuple[Site, Reservation] | None) -> bool:
    """Keep the slices that a pod awaits on the node where the scheduler makes room for it."""
    site = draft.board.by_name.get(pod.nominated_node or "")
    if (
        site is None
        or site.survey.outage
        or pod.nominated_by_us
        or (reserved and reserved[0] is site)
    ):
        return False
    # One that is still being carved is another pod's, whose reservation keeps it in the spec.
    slices = list(filter(site.survey.exists, site.survey.idle_slices(site.spaces, pod.slices, {})))
    leaving = sum(
        other.terminating and other.priority < pod.priority for other in site.survey.bound
    )
    if not leaving and len(slices) < sum(pod.slices.values()):
        return False
    draft.board.place(pod, site, slices)
    if leaving:
        message = (
            f"The scheduler is making room for {request_text(pod)} on node {site.name}, "
            f"where {counted(leaving, 'pod')} must first end."
        )
        draft.told.append(Waiting(pod, Reason.PREEMPTING, message))
    else:
        draft.placements.append(Placement(pod, site.name, tuple(slices), carving=False))
    return True


def _resume(draft: Draft, pod: Pod, site: Site, reservation: Reservation) -> bool:
    survey, until = site.survey, reservation.until
    if until <= draft.now:
        draft.setbacks[pod.uid] = after_lapse(draft.setbacks.get(pod.uid), reservation, survey)
    if until <= draft.now or survey.outage:
        return False
    if any(survey.is_given_up(s.gpu) and not survey.exists(s) for s in reservation.slices):
        draft.failing[pod.uid] = site, reservation
        return False
    # The scheduler may have given the very slices to another pod. Any like them will do.
    meant = {piece: False for r in survey.node.spec.reservations for piece in r.slices}
    meant |= dict.fromkeys(reservation.slices, True)
    slices = survey.idle_slices(site.spaces, pod.slices, meant)
    if len(slices) < sum(pod.slices.values()):
        if any(gpu in site.spaces and i in site.spaces[gpu].taken for gpu, i in reservation.slices):
            draft.thefts[theft_key(pod.uid)] = Theft(pod.nomination.times)
        return False
    if not draft.board.filters.allowed(pod) >> site.position & 1:
        return False
    draft.board.place(pod, site, slices)
    if len(reservation.slices) > len(slices):
        slices += [spare for spare in survey.set_aside if spare.instance.profile in pod.slices]
    if in_flight(survey.node) and not all(map(survey.exists, slices)):
        if until - draft.now <= RENEW_BELOW_SECONDS:
            until = draft.new_expiry
        draft.reviews.append(until - RENEW_BELOW_SECONDS)
    draft.reserve(pod, site, slices, min(until, draft.new_expiry))
    return True


def _leave_to_scheduler(draft: Draft, pod: Pod) -> bool:
    """A new pod that the scheduler has not refused may be on its way to a free slice."""
    if pod.refused or draft.now >= pod.created + VERDICT_SECONDS:
        return False
    board = draft.board
    draft.reviews.append(int(pod.created) + VERDICT_SECONDS)
    if choice := board.best(pod.slices, board.filters.allowed(pod) & board.live):
        site, (cost, slices) = choice
        if cost < CREATED and all(map(site.survey.exists, slices)):
            board.place(pod, site, slices)
            draft.placements.append(Placement(pod, site.name, slices, carving=False))
    return True
