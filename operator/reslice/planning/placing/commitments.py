"""What is promised or under way. It is honoured first, whatever the priorities."""

from collections.abc import Mapping
from functools import partial

from reslice.model.layouts import Slice
from reslice.model.pods import Pod
from reslice.model.reasons import Reason
from reslice.model.reservations import Reservation
from reslice.model.text import counted
from reslice.planning.decisions import Waiting, devices_text
from reslice.planning.gpus.fitting import Fit
from reslice.planning.gpus.spaces import CREATED
from reslice.planning.nodes.arithmetic import unclaimed_shares
from reslice.planning.nodes.progress import in_flight, is_switching
from reslice.planning.nodes.sites import Site
from reslice.planning.placing.choices import Choice, idle_choice
from reslice.planning.placing.draft import Draft
from reslice.planning.placing.lapses import after_lapse
from reslice.planning.setbacks import Theft, theft_key
from reslice.planning.sharing.demand import request_text
from reslice.planning.sharing.grants import assigned_devices, assigned_grants

RENEW_BELOW_SECONDS = 12
"""While a carve lasts, its pod keeps more time than the scheduler's longest back-off of 10 s."""
VERDICT_SECONDS = 3
"""How long the scheduler gets to find a new pod a slice that exists, on any node."""


def honour(
    draft: Draft, pods: list[Pod], reserved: Mapping[str, tuple[Site, Reservation]]
) -> list[Pod]:
    """Returns the pods that still have to be served."""
    pods = [pod for pod in pods if not _keep_seats(draft, pod, reserved.get(pod.uid))]
    pods = [pod for pod in pods if not _honour_nomination(draft, pod, reserved.get(pod.uid))]
    pods = [p for p in pods if not (p.uid in reserved and _resume(draft, p, *reserved[p.uid]))]
    pods = [pod for pod in pods if not _is_stranded(draft, pod)]
    return [pod for pod in pods if not _leave_to_scheduler(draft, pod)]


def _is_stranded(draft: Draft, pod: Pod) -> bool:
    """Kubernetes lets nobody undo a pin, so the pod is told the only way out."""
    if not (pod.assignment and pod.unschedulable):
        return False
    name = pod.assignment.node
    pin, terms = ("metadata.name", "In", name), pod.constraints.node_affinity or ()
    if not any((r.key, r.operator, *r.values) == pin for term in terms for r in term.fields):
        return False
    site = draft.board.by_name.get(name)
    if site is None:
        fate = "is gone or no longer managed"
    elif site.survey.outage:
        fate = f"is unavailable: {site.survey.outage}"
    elif site.survey.node.cordoned:
        fate = "is cordoned"
    else:
        return False
    message = (
        f"It was pinned to node {name}, which {fate}. A pin cannot be undone: to run it "
        "elsewhere, delete the pod and create it anew."
    )
    draft.told.append(Waiting(pod, Reason.NODE_UNAVAILABLE, message))
    return True


def _keep_seats(draft: Draft, pod: Pod, reserved: tuple[Site, Reservation] | None) -> bool:
    """A released pod can be bound at any moment, so its devices are its own while it waits."""
    site = draft.board.by_name.get(pod.assignment.node) if pod.assignment else None
    if site is None or pod.has_our_gate or site.survey.outage:
        return False
    if site.pool.kinds.isdisjoint(pod.slices) and not site.is_choosy(pod):
        return False
    survey = site.survey
    places = dict.fromkeys(assigned_devices(pod, survey.node), True)
    until = min(reserved[1].until, draft.new_expiry) if reserved and reserved[0] is site else 0
    choice, is_complete = idle_choice(site, pod, places, must_exist=True)
    # The agent's count can outrun the pod's own update, and its shares then seem taken.
    is_on_its_way = until > draft.now or not pod.unschedulable
    if not is_complete or (is_on_its_way and set(choice.fit.slices) != set(places)):
        if not places or not all(map(partial(_is_there, site, pod), places)):
            return False
        portions = assigned_grants(pod, survey.node, site.pool)
        choice = Choice(site, Fit(0, tuple(places)), tuple(portions))
    if until > draft.now:
        draft.board.place(pod, site, choice.fit.slices, choice.portions)
        draft.reserve(pod, site, choice.fit.slices, until, choice.portions)
    elif is_on_its_way or set(choice.fit.slices) != set(places):
        draft.expect(pod, choice)
    else:
        draft.board.place(pod, site, choice.fit.slices, choice.portions)
        message = (
            f"Node {site.name} keeps {devices_text(places, choice.portions)} for it, but the "
            "scheduler has not placed the pod there; its FailedScheduling Event says why."
        )
        if not _is_stranded(draft, pod):
            draft.told.append(Waiting(pod, Reason.SLICE_NOT_TAKEN, message))
    return True


def _is_there(site: Site, pod: Pod, place: Slice) -> bool:
    space = site.spaces.get(place.gpu)
    is_usable = space is not None and (place in site.pool.in_use or place.instance in space.idle)
    return is_usable and site.pool.device(place).kind in pod.slices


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
    choice, is_complete = idle_choice(site, pod, {}, must_exist=True)
    leaving = sum(
        other.terminating and other.priority < pod.priority for other in site.survey.bound
    )
    if not leaving and not is_complete:
        return False
    if leaving:
        draft.board.place(pod, site, choice.fit.slices, choice.portions)
        message = (
            f"The scheduler is making room for {request_text(pod)} on node {site.name}, "
            f"where {counted(leaving, 'pod')} must first end."
        )
        draft.told.append(Waiting(pod, Reason.PREEMPTING, message))
    else:
        draft.expect(pod, choice)
    return True


def _resume(draft: Draft, pod: Pod, site: Site, reservation: Reservation) -> bool:
    survey, until = site.survey, reservation.until
    # Behind our gate, a pod has had no chance to take what was there.
    if until <= draft.now and not (
        pod.has_our_gate and all(map(survey.exists, reservation.slices))
    ):
        draft.lapses[pod.uid] = after_lapse(draft.lapses.get(pod.uid), reservation, survey)
    if until <= draft.now or survey.outage:
        return False
    if any(survey.is_given_up(s.gpu) and not survey.exists(s) for s in reservation.slices):
        draft.failing[pod.uid] = site, reservation
        return False
    # The scheduler may have given the very slices to another pod. Any like them will do.
    meant = {piece: False for r in survey.node.spec.reservations for piece in r.slices}
    meant |= dict.fromkeys(reservation.slices, True)
    (_, (_, found), portions), is_complete = idle_choice(site, pod, meant)
    slices = list(found)
    if not is_complete:
        return _resume_without_devices(draft, pod, site, reservation)
    if not site.is_in(draft.board.filters.allowed(pod)):
        return False
    draft.board.place(pod, site, slices, portions)
    if len(reservation.slices) > len(slices):
        spares = (spare for spare in survey.set_aside if spare not in found)
        slices += [spare for spare in spares if site.pool.device(spare).kind in pod.slices]
    switching = (is_switching(survey.node, piece.gpu, draft.now) for piece in slices)
    if (in_flight(survey.node) or any(switching)) and not all(map(survey.exists, slices)):
        if until - draft.now <= RENEW_BELOW_SECONDS:
            until = draft.new_expiry
        draft.reviews.append(until - RENEW_BELOW_SECONDS)
    draft.reserve(pod, site, slices, min(until, draft.new_expiry), portions)
    return True


def _resume_without_devices(draft: Draft, pod: Pod, site: Site, reservation: Reservation) -> bool:
    if _has_its_shares(draft, pod, site):
        draft.reserve(pod, site, reservation.slices, min(reservation.until, draft.new_expiry))
        return True
    if any(gpu in site.spaces and i in site.spaces[gpu].taken for gpu, i in reservation.slices):
        draft.thefts[theft_key(pod.uid)] = Theft(pod.nomination.times)
    return False


def _has_its_shares(draft: Draft, pod: Pod, site: Site) -> bool:
    """The agent's count can outrun the pod's own update. Carving for it again would be waste."""
    if pod.has_our_gate or not site.pool.kinds.issuperset(pod.slices):
        return False
    counted_already = [*site.survey.bound, *draft.seated.setdefault(site.name, [])]
    node = site.survey.node
    if any(unclaimed_shares(node, counted_already, k) < n for k, n in pod.slices.items()):
        return False
    draft.seated[site.name].append(pod)
    return True


def _leave_to_scheduler(draft: Draft, pod: Pod) -> bool:
    """A new pod that the scheduler has not refused may be on its way to a free slice."""
    if pod.unschedulable or pod.has_our_gate or draft.now >= pod.created + VERDICT_SECONDS:
        return False
    board = draft.board
    draft.reviews.append(int(pod.created) + VERDICT_SECONDS)
    if choice := board.best(pod, board.live_nodes_for(pod)):
        site, (cost, slices), _ = choice
        if cost < CREATED and all(map(site.survey.exists, slices)):
            draft.expect(pod, choice)
    return True
