"""Shows an autoscaler that gated pods lack room.

It sees no pod behind a gate, and a pod without one takes the next freed slice out of turn. So one
pod goes ahead now and then, and the others follow only while the cluster is seen to grow.
"""

import math
from collections.abc import Sequence

from reslice.model.pods import Pod
from reslice.planning.decisions import Release
from reslice.planning.retries import Autoscaling, Shown
from reslice.planning.state import CycleState

AFTER_SECONDS = 30
PAUSE_SECONDS = 900
"""Between two pods that are shown for the same nodes."""
GROWING_SECONDS = 600
"""After a node has joined."""


def show_to_autoscaler(
    state: CycleState, gated: Sequence[Pod], ungated: Sequence[Pod]
) -> tuple[list[Release], Autoscaling | None]:
    """Neither `gated` nor `ungated` pods have a place. The former may be released, in turn."""
    now, nodes, unmountable = state.now, len(state.nodes), state.filters.unmountable
    before = state.snapshot.retries.autoscaling or Autoscaling(nodes)
    grown = now if nodes > before.nodes else min(before.grown, now)
    is_growing = now < grown + GROWING_SECONDS
    shown = {k: it for k, it in before.shown.items() if it.since <= now < it.since + PAUSE_SECONDS}
    # No autoscaler adds a node for a pod that cannot mount its claims.
    gated = [pod for pod in gated if not (pod.claims and unmountable(pod))]
    visible = {pod.constraints for pod in ungated if gated and not unmountable(pod)}
    releases = []
    for pod in gated:
        ahead = shown.get(pod.constraints)
        is_its_turn = ahead.uid == pod.uid if ahead else pod.constraints not in visible
        if not (is_growing or is_its_turn):
            continue
        if now < (due := math.ceil(pod.created + AFTER_SECONDS)):
            state.reviews.append(due)
        elif is_growing:
            releases.append(Release(pod, "the cluster is growing, and it may need a new node"))
        else:
            shown.setdefault(pod.constraints, Shown(pod.uid, now))
            releases.append(Release(pod, "an autoscaler has to see that it lacks room"))
    if gated:
        state.reviews += [it.since + PAUSE_SECONDS for it in shown.values()]
    return releases, Autoscaling(nodes, grown, shown) if shown or is_growing or visible else None
