"""Shows an autoscaler that gated pods lack room.

It sees no pod behind a gate, and a pod without one takes the next freed slice out of turn. So one
pod goes ahead now and then, and the others follow only while the cluster is seen to grow.
"""

import math
from collections.abc import Iterator, Sequence

from reslice.model.pods import Pod
from reslice.planning.decisions import Release
from reslice.planning.placing.draft import Draft
from reslice.planning.setbacks import SCOUTING_KEY, Scout, Scouting
from reslice.planning.snapshot import Snapshot

AFTER_SECONDS = 30
PAUSE_SECONDS = 900
"""Between two scouts for the same nodes."""
GROWING_SECONDS = 600
"""After a node has joined."""


def send_scouts(
    draft: Draft, snapshot: Snapshot, gated: Sequence[Pod], unplaced: Sequence[Pod]
) -> Iterator[Release]:
    """`gated` are those of the `unplaced` that may be sent, the first in line first."""
    now, nodes, before = draft.now, len(draft.board.sites), snapshot.setbacks.get(SCOUTING_KEY)
    if not isinstance(before, Scouting):
        before = Scouting(nodes, -math.inf, {})
    grown = now if nodes > before.nodes else min(before.grown, now)
    is_growing = now < grown + GROWING_SECONDS
    scouts = {key: s for key, s in before.scouts.items() if s.sent <= now < s.sent + PAUSE_SECONDS}
    visible = {pod.constraints for pod in unplaced if not pod.has_our_gate} if gated else set()
    for pod in gated:
        scout = scouts.get(pod.constraints)
        is_its_turn = scout.uid == pod.uid if scout else pod.constraints not in visible
        if not (is_growing or is_its_turn):
            continue
        if now < (due := math.ceil(pod.created + AFTER_SECONDS)):
            draft.reviews.append(due)
        elif is_growing:
            yield Release(pod, "the cluster is growing, and it may need a new node")
        else:
            scouts.setdefault(pod.constraints, Scout(pod.uid, now))
            yield Release(pod, "an autoscaler has to see that it lacks room")
    if gated:
        draft.reviews += [scout.sent + PAUSE_SECONDS for scout in scouts.values()]
    if scouts or is_growing or (gated and visible):
        draft.scouting = Scouting(nodes, grown, scouts)
