"""What follows when a reservation lapses and its pod still waits."""

from reslice.model.reasons import Reason
from reslice.model.reservations import Reservation
from reslice.model.text import counted
from reslice.planning.decisions import devices_text
from reslice.planning.setbacks import Lapses
from reslice.planning.survey import Survey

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


def retry_at(setback: Lapses) -> int:
    return setback.last_expiry + _pause(setback.count, setback.reason)


def _pause(count: int, reason: Reason) -> int:
    """Grows fast, so that a pod that never takes a slice causes only a handful of carves."""
    return min(FIRST_PAUSE_SECONDS << 2 * (count - 1), LONGEST_PAUSE_SECONDS[reason])
