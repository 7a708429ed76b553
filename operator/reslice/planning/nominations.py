"""When to steer a pod to the node that carves for it, with `status.nominatedNodeName`.

Kubernetes regards that field as the scheduler's, and autoscalers skip nominated pods. So it is
set only while a slice is being carved or offered, a bounded number of times, and never over
someone else's.
"""

from collections.abc import Iterable, Iterator

from reslice.model.pods import Nomination, Pod
from reslice.planning.decisions import Placement
from reslice.planning.plan import Plan

FIRST_NOMINATIONS = 3
MOST_NOMINATIONS = 48


def nominations(pods: Iterable[Pod], plan: Plan, enabled: bool) -> Iterator[tuple[Pod, Nomination]]:
    """The pods whose nomination should change. A nomination without a node withdraws ours."""
    for pod in pods:
        outcome = plan.outcomes.get(pod.uid)
        placement = outcome if isinstance(outcome, Placement) else None
        if not (placement or pod.nomination.node):
            continue
        if not pod.is_pending or (pod.nominated_node and not pod.nominated_by_us):
            continue
        times = pod.nomination.times
        if enabled and placement and placement.node == pod.nominated_node:
            continue
        if enabled and placement and _needs_steering(pod, placement, plan):
            yield pod, Nomination(node=placement.node, times=times + 1)
        elif pod.nominated_by_us or pod.nomination.node not in (None, placement and placement.node):
            # A note left behind would pass the scheduler's own nomination off as ours.
            yield pod, Nomination(node=None, times=times)


def _needs_steering(pod: Pod, placement: Placement, plan: Plan) -> bool:
    """Each failed scheduling attempt clears a nomination, so under churn one carve can use several.

    A pod that has lost a slice gets as many again as it has had, also for a slice that exists.
    """
    times, at_loss = pod.nomination.times, plan.retries.lost_slices.get(pod.uid)
    if at_loss is not None:
        return times < min(max(2 * at_loss, FIRST_NOMINATIONS), MOST_NOMINATIONS)
    is_carved_for_it = placement.carving or placement.cleared or pod.has_our_gate
    is_carved_for_it |= placement.node == pod.nomination.node
    return is_carved_for_it and times < FIRST_NOMINATIONS
