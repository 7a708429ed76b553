"""Lets the gated pods of a gang go together. Their scheduler would bind none of a part."""

from collections.abc import Iterator, Sequence, Set

from reslice.model.pods import Pod
from reslice.planning.decisions import Placement, Release
from reslice.planning.demand import Demand, Gang
from reslice.planning.state import CycleState


def as_gangs(state: CycleState, releases: Sequence[Release]) -> list[Release]:
    """Returns the releases, with those of each gang's minimum completed or dropped."""
    if not state.gang_of:
        return list(releases)
    others: list[Release] = []
    by_gang: dict[str, dict[str, Release]] = {}
    for release in releases:
        gang = state.gang_of.get(uid := release.pod.uid)
        if gang and uid in gang.together and release.pod.has_our_gate and not release.evicts:
            by_gang.setdefault(gang.key, {})[uid] = release
        else:
            others.append(release)
    return others + [
        release
        for key, own in by_gang.items()
        for release in _all_or_none(state, state.gang_of[key], own)
    ]


def can_be_shown(state: CycleState, pod: Pod) -> bool:
    """Whether the pod's gang, if it has one, could go with it to show an autoscaler the need."""
    if not (gang := state.gang_of.get(pod.uid)):
        return True
    demands = {state.entries[pod.uid].demand}
    return pod.uid in gang.together and all(
        _may_follow(state, other, demands) for other in gang.pods if other.has_our_gate
    )


def _all_or_none(state: CycleState, gang: Gang, own: dict[str, Release]) -> Iterator[Release]:
    """Without places they all go if one does, so that an autoscaler sees the whole need."""
    # Let go early, a pod would have victims before its slice.
    if gang.gathers_until > state.now:
        return
    gated = [pod for pod in gang.pods if pod.has_our_gate]
    demands = {state.entries[uid].demand for uid, release in own.items() if not release.node}
    if all(pod.uid in own or _may_follow(state, pod, demands) for pod in gated):
        yield from (own.get(pod.uid) or Release(pod, "it goes with its gang") for pod in gated)


def _may_follow(state: CycleState, pod: Pod, released: Set[Demand]) -> bool:
    """Whether it may go without a place, as other pods with these demands do."""
    hold, demand = state.holds.get(pod.uid), state.entries[pod.uid].demand
    if isinstance(state.outcomes.get(pod.uid), Placement) or (hold and hold.victims):
        return False
    is_like_them = demand in released and state.nodes.shared_kinds.isdisjoint(demand.wanted)
    return is_like_them or not pod.memory_request
