"""When to steer a pod to the node that carves for it, with `status.nominatedNodeName`.

Kubernetes regards that field as the scheduler's, and autoscalers skip nominated pods. So it is
set only while a slice is being carved, a few times at most, and never over someone else's.
"""

from collections.abc import Iterable, Iterator

from reslice.model.pods import Nomination, Pod
from reslice.planning.snapshot import Plan

MAX_NOMINATIONS = 3


def nominations(pods: Iterable[Pod], plan: Plan, enabled: bool) -> Iterator[tuple[Pod, Nomination]]:
    """The pods whose nomination should change. A nomination without a node withdraws ours."""
    placements = {placement.pod.uid: placement for placement in plan.placements}
    for pod in pods:
        if not pod.waits_for_slices or (pod.nominated_node and not pod.nominated_by_us):
            continue
        placement, times = placements.get(pod.uid), pod.nomination.times
        if enabled and placement and placement.node == pod.nominated_node:
            continue
        if enabled and placement and placement.carving and times < MAX_NOMINATIONS:
            yield pod, Nomination(node=placement.node, times=times + 1)
        elif pod.nominated_by_us or pod.nomination.node not in (None, placement and placement.node):
            # A note left behind would pass the scheduler's own nomination off as ours.
            yield pod, Nomination(node=None, times=times)
