"""Tells pods what they would get on the nodes whose policy is a dry run."""

from collections.abc import Sequence

from reslice.model.pods import Pod
from reslice.model.profiles import is_slice
from reslice.model.reasons import Reason
from reslice.model.text import counted
from reslice.planning.decisions import Waiting, devices_text
from reslice.planning.gpus.spaces import CREATED, DESTROYED, SWITCHED, TROUBLED
from reslice.planning.placing.draft import Draft
from reslice.planning.placing.queues import Queue


def rehearse_left_over(draft: Draft, queues: Sequence[Queue]) -> None:
    for queue in queues if draft.board.rehearsals else ():
        while queue.head and rehearse(draft, queue.head):
            queue.served += 1


def rehearse(draft: Draft, pod: Pod) -> bool:
    """Returns whether any of those nodes has a place for it."""
    board = draft.board
    choice = board.best(pod, board.filters.allowed(pod) & board.rehearsals)
    if not choice:
        return False
    site, (cost, slices), portions = choice
    is_offered = site.survey.is_served or not any(map(is_slice, pod.slices))
    if is_offered and cost % TROUBLED < CREATED and all(map(site.survey.exists, slices)):
        draft.expect(pod, choice)
        return True
    board.place(pod, site, slices, portions)
    price = counted(cost % SWITCHED // DESTROYED, "idle slice")
    if switches := cost % TROUBLED // SWITCHED:
        price += f" and the MIG mode of {counted(switches, 'GPU')}"
    message = (
        f"Policy {site.survey.policy.name} is a dry run. Otherwise the pod would get "
        f"{devices_text(slices, portions)} of node {site.name}, at the cost of {price}."
    )
    draft.told.append(Waiting(pod, Reason.DRY_RUN, message))
    return True
