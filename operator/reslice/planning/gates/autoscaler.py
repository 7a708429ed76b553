"""Shows an autoscaler that gated pods lack room.

It sees no pod behind a gate, and a pod without one takes the next freed slice out of turn. So one
pod goes ahead now and then, and the others follow only while the cluster is seen to grow.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import merge

from reslice.model.constraints import Constraints
from reslice.model.pods import Pod
from reslice.planning.decisions import Release
from reslice.planning.demand import Entry
from reslice.planning.demand.groups import Group
from reslice.planning.gates.gangs import can_be_shown
from reslice.planning.retries import Autoscaling, Shown
from reslice.planning.state import CycleState

AFTER_SECONDS = 30
PAUSE_SECONDS = 900
"""Between two pods that are shown for the same nodes."""
GROWING_SECONDS = 600
"""After a node has joined."""

_GROWING = "the cluster is growing, and it may need a new node"
_UNSEEN = "an autoscaler has to see that it lacks room"


def show_to_autoscaler(
    state: CycleState, gated: Sequence[tuple[Group, bool]], is_left: Callable[[Entry], bool]
) -> tuple[list[Release], Autoscaling | None]:
    """Releases, in turn, some of those pods of `gated` that the plan has left without a place.

    Each group comes with whether its pods must go one by one. Several pods with shares would be
    bound to a new node by its total.
    """
    now, nodes = state.now, len(state.nodes)
    before = state.snapshot.retries.autoscaling or Autoscaling(nodes)
    grown = now if nodes > before.nodes else min(before.grown, now)
    is_growing = now < grown + GROWING_SECONDS
    shown = {k: it for k, it in before.shown.items() if it.since <= now < it.since + PAUSE_SECONDS}

    def waiting(entries: Iterable[Entry]) -> Iterator[Pod]:
        return (entry.pod for entry in entries if is_left(entry) and can_be_shown(state, entry.pod))

    if not any(any(waiting(group.entries)) for group, _ in gated):
        return [], Autoscaling(nodes, grown, shown) if shown or is_growing else None
    ungated = state.entries.ungated.values()
    visible = {it.first.pod.constraints for it in ungated if any(map(is_left, it.entries))}
    pools: dict[tuple[Constraints, bool], list[Sequence[Entry]]] = {}
    for group, one_by_one in gated:
        pools.setdefault((group.first.pod.constraints, one_by_one), []).append(group.entries)

    releases = []
    for (constraints, one_by_one), lines in pools.items():
        ahead = shown.get(constraints)
        if is_growing and not one_by_one:
            due = _due(state, waiting(merge(*lines)))
            releases += [Release(pod, _GROWING) for pod in due]
        elif ahead and ahead.since >= grown:  # Its release may not have been written.
            entry = state.entries.get(ahead.uid)
            if entry and entry.pod.has_our_gate and any(entry in line for line in lines):
                releases += [Release(pod, _UNSEEN) for pod in waiting([entry])]
        elif constraints not in visible and (
            pod := next(_due(state, waiting(merge(*lines))), None)
        ):
            shown[constraints] = Shown(pod.uid, now)
            releases.append(Release(pod, _UNSEEN))
    state.reviews += [it.since + PAUSE_SECONDS for it in shown.values()]
    releases.sort(key=lambda release: state.entries[release.pod.uid].turn)
    return releases, Autoscaling(nodes, grown, shown) if shown or is_growing or visible else None


def _due(state: CycleState, pods: Iterable[Pod]) -> Iterator[Pod]:
    for pod in pods:
        if state.now < (due := math.ceil(pod.created + AFTER_SECONDS)):
            state.reviews.append(due)
        else:
            yield pod
