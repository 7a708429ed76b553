"""What follows when a reservation lapses and its pod still waits."""

from collections.abc import Set

from reslice.model.pods import Pod
from reslice.model.reasons import Reason
from reslice.model.reservations import Reservation
from reslice.model.text import counted
from reslice.planning.decisions import Waiting, devices_text
from reslice.planning.gpus.spaces import CREATED, TROUBLED
from reslice.planning.nodes.sites import Site, nodes_of
from reslice.planning.nodes.survey import Survey
from reslice.planning.placing.choices import Choice, choice_on
from reslice.planning.placing.draft import Draft
from reslice.planning.placing.rehearsals import rehearse
from reslice.planning.setbacks import Lapses

FIRST_PAUSE_SECONDS = 2
LONGEST_PAUSE_SECONDS = {Reason.SLICE_NOT_TAKEN: 6 * 3600, Reason.CARVE_FAILED: 300}
"""A failed carve is not the pod's fault, so it must not wait for hours after the repair."""

_UNSERVED = "its kubelet offers 0 slices, as when the agent is not running"


def after_lapse(before: Lapses | None, reservation: Reservation, survey: Survey) -> Lapses:
    if before and before.last_expiry == reservation.until:
        return before  # The write that removes the reservation has not landed yet.
    node = survey.node.name
    count = before.count + 1 if before else 1
    declined = before.declined_nodes if before else frozenset()
    failed = before.failed_gpus if before else frozenset()
    missing = [
        s for s in reservation.slices if not survey.exists(s) or s.gpu in survey.gpu_problems
    ]
    if missing or survey.outage or survey.is_unserved:
        gpus = {piece.gpu for piece in missing or reservation.slices}
        causes = [survey.gpu_problems[gpu] for gpu in sorted(gpus) if gpu in survey.gpu_problems]
        otherwise = _UNSERVED if survey.is_unserved else "its agent did not make it"
        cause = survey.outage or "; ".join(causes) or otherwise
        reason = Reason.CARVE_FAILED
        message = f"Node {node} did not provide {devices_text(reservation.slices)}: {cause}."
        failed |= {(node, gpu) for gpu in gpus}
    else:
        reason = Reason.SLICE_NOT_TAKEN
        message = (
            f"Node {node} offered {devices_text(reservation.slices)}, but the scheduler did not "
            "place the pod there; its FailedScheduling Event says why."
        )
        declined |= {node}
    message += (
        f" That makes {counted(count, 'attempt')}; another follows after"
        f" {_pause(count, reason)} s if there is a place to try."
    )
    return Lapses(count, reservation.until, reason, message, declined, failed)


def retry_at(lapses: Lapses) -> int:
    return lapses.last_expiry + _pause(lapses.count, lapses.reason)


def _pause(count: int, reason: Reason) -> int:
    """Grows fast, so that a pod that never takes a slice causes only a handful of carves."""
    return min(FIRST_PAUSE_SECONDS << 2 * (count - 1), LONGEST_PAUSE_SECONDS[reason])


def serve_after_lapse(draft: Draft, pod: Pod) -> bool:
    """Returns whether the pod has been dealt with."""
    nodes = draft.board.live_nodes_for(pod)
    if choice := second_try(draft, pod, draft.lapses[pod.uid], nodes):
        draft.commit(pod, choice)
    return bool(choice) or explain_lapse(draft, pod, nodes)


def second_try(draft: Draft, pod: Pod, lapses: Lapses, nodes: int) -> Choice | None:
    """After a pause, try new places first. Carve in an old one only if the slice is gone.

    A failed carve is no reason to leave a sound place unused, even during the pause.
    """
    is_pausing = draft.now < retry_at(lapses)
    if is_pausing and lapses.reason != Reason.CARVE_FAILED:
        return None
    board = draft.board
    failed = _among(draft, {node for node, _ in lapses.failed_gpus} - lapses.declined_nodes, nodes)
    known = nodes_of([*failed, *_among(draft, lapses.declined_nodes, nodes)])
    choices = [board.best(pod, nodes & ~known)]
    for site in failed:
        sound = {g: s for g, s in site.spaces.items() if (site.name, g) not in lapses.failed_gpus}
        choices.append(choice_on(site, pod.slices, sound, pod.memory_request))
    untried = min(filter(None, choices), key=lambda choice: choice.fit.cost, default=None)
    if is_pausing:
        return untried if untried and untried.fit.cost < TROUBLED else None
    return untried or board.best(pod, nodes & ~nodes_of(_stocked(draft, pod, nodes)))


def explain_lapse(draft: Draft, pod: Pod, nodes: int) -> bool:
    """Tells the pod and returns True if it waits for its lapses, and not for lack of room."""
    lapses = draft.lapses[pod.uid]
    if draft.now < retry_at(lapses):
        draft.reviews.append(retry_at(lapses))
    elif rehearse(draft, pod):
        return True
    elif not _stocked(draft, pod, nodes):
        return False
    draft.told.append(Waiting(pod, lapses.reason, lapses.message))
    return True


def _stocked(draft: Draft, pod: Pod, nodes: int) -> list[Site]:
    """Nodes that the scheduler has declined for a pod although they have its slices."""
    declined = _among(draft, draft.lapses[pod.uid].declined_nodes, nodes)
    choices = filter(
        None, (choice_on(site, pod.slices, site.spaces, pod.memory_request) for site in declined)
    )
    return [site for site, found, _ in choices if found.cost % TROUBLED < CREATED]


def _among(draft: Draft, names: Set[str], nodes: int) -> list[Site]:
    sites = (draft.board.by_name.get(name) for name in sorted(names))
    return [site for site in sites if site and site.is_in(nodes)]
