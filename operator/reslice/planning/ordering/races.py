"""When a request by memory has its place, but must keep its gate a little longer.

The scheduler binds a pod for any like device of the node. The agent must refuse it if its share
was assigned on another one, or if the device is on a GPU that the pod excludes.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cached_property

from reslice.model.layouts import Slice
from reslice.model.pods import Pod
from reslice.model.profiles import resource_of
from reslice.planning.decisions import Placement
from reslice.planning.nodes.progress import in_flight
from reslice.planning.nodes.sites import Site
from reslice.planning.placing.draft import Draft
from reslice.planning.snapshot import Snapshot

REPORT_SECONDS = 30
"""How long a pod's slices may go unnamed before they count as lost, or as an init container's."""
LAG_SECONDS = 3
"""How far the agent's count of shares usually lags behind a start time, which is rounded down."""


class Races:
    def __init__(self, draft: Draft, snapshot: Snapshot) -> None:
        self._draft, self._snapshot = draft, snapshot

    def could_lose(self, placement: Placement) -> bool:
        """Whether its devices might be another's by the time that the kubelet admits it."""
        pod, site = placement.pod, self._draft.board.by_name[placement.node]
        shared = site.pool.kinds.intersection(pod.slices)
        named = pod.slices.keys() - shared if site.is_choosy(pod) else set()
        if not (shared or named):
            return False
        return (
            any((site.name, resource_of(kind)) in self._placeheld for kind in (*shared, *named))
            or any(_may_be_leaving(site, place) for place in placement.slices)
            or (bool(named) and self._has_rivals(pod, site, named))
            or any(
                site.pool.device(share.place).free < self._unlocated(site, share.kind)
                for share in placement.shares
            )
        )

    @cached_property
    def _placeheld(self) -> set[tuple[str | None, str]]:
        """Nodes and resources. A device that is back on offer shows as free, but need not be."""
        live = (pod for pod in self._snapshot.pods if pod.placeholder and not pod.finished)
        return {(pod.node, resource) for pod in live for resource in pod.requests}

    def _unlocated(self, site: Site, kind: str) -> int:
        """The shares that other pods are taking, on devices that the plan has only guessed."""
        draft, resource = self._draft, resource_of(kind)
        bound = [pod for pod in site.survey.bound if resource in pod.requests]
        new = [pod for pod in bound if _is_new(pod, draft.now, REPORT_SECONDS)]
        uncounted = min(site.survey.owed.get(kind, 0), sum(pod.requests[resource] for pod in new))
        # The count also seems right if it still has a pod that ended instead of one that began.
        newest = [pod for pod in new if not pod.assignment and _is_new(pod, draft.now, LAG_SECONDS)]
        draft.reviews += [pod.started + LAG_SECONDS for pod in newest if pod.started]
        coming = (
            pod.requests.get(resource, 0)
            for pod in self._coming[site.name]
            if not pod.memory_request
        )
        return max(uncounted, sum(pod.requests[resource] for pod in newest)) + sum(coming)

    @cached_property
    def _coming(self) -> Mapping[str, list[Pod]]:
        """By node, the placed pods that the scheduler may bind at any moment."""
        by_node = defaultdict(list)
        for placement in self._draft.placements:
            if not placement.pod.has_our_gate:
                by_node[placement.node].append(placement.pod)
        return by_node

    def _has_rivals(self, pod: Pod, site: Site, kinds: set[str]) -> bool:
        """Whether the scheduler might not bind it at once, or another pod get its slice first."""
        draft, survey = self._draft, site.survey
        arriving = [
            *(other for other in survey.bound if _is_settling(other, site, draft.now)),
            *self._coming[site.name],
        ]
        doomed = (survey.reports[gpu].layout - space.layout for gpu, space in site.spaces.items())
        return (
            any(not kinds.isdisjoint(other.slices) for other in arriving)
            or any(instance.profile in kinds for layout in doomed for instance in layout)
            or any(survey.spare.get(resource_of(k), math.inf) < pod.slices[k] for k in kinds)
        )


def _may_be_leaving(site: Site, place: Slice) -> bool:
    """An agent that is still at an older plan may be about to send a placeholder for it."""
    node = site.survey.node
    return in_flight(node) and place.gpu in node.spec.layouts and place not in site.survey.holders


def _is_settling(pod: Pod, site: Site, now: float) -> bool:
    """Until the agent says which slices a bound pod got, any that seems free may be among them."""
    named = Counter(s.instance.profile for s, key in site.survey.holders.items() if key == pod.key)
    is_unnamed = bool(Counter(pod.slices) - named)
    return not pod.admitted or (is_unnamed and _is_new(pod, now, REPORT_SECONDS))


def _is_new(pod: Pod, now: float, seconds: int) -> bool:
    return not pod.admitted or (pod.started is not None and now < pod.started + seconds)
