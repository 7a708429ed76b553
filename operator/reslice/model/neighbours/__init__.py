"""The APIs of gang schedulers, batch queues, autoscalers and DRA. A cluster may have any, or none.

A further system is a row in `APIS`, a class whose `groups` describes its gangs, and a row in
`memberships.py` for how its pods are marked.
"""

import math
from collections.abc import Mapping, Sequence, Set
from functools import cached_property
from typing import NamedTuple

import msgspec

from reslice.model.dra import API_GROUP as _DRA
from reslice.model.memberships import GroupId
from reslice.model.neighbours import dra, kueue, schedulers, volcano
from reslice.model.neighbours.karpenter import NodeClaim
from reslice.model.neighbours.objects import Lookup, Neighbour, PodGroup, PriorityClass
from reslice.model.records import Json

__all__ = ["APIS", "RESOURCE_CLAIMS", "Neighbour", "NeighbourApi", "Neighbours", "PodGroup"]

_VOLCANO, _KUEUE, _KUBERNETES = "scheduling.volcano.sh", "kueue.x-k8s.io", "scheduling.k8s.io"
_KUEUE_VERSIONS = "v1beta2", "v1beta1"


class NeighbourApi(NamedTuple):
    group: str
    versions: tuple[str, ...]
    """The preferred first."""
    kind: str
    plural: str
    schema: type[Neighbour]
    is_namespaced: bool = True
    only_beside: tuple[str, ...] = ()
    """It is read only where one of these groups is served."""

    @property
    def is_dra(self) -> bool:
        return self.group == _DRA

    def parse(self, raw: Json) -> Neighbour:
        """Raises ValueError."""
        return msgspec.convert(_without_nulls(raw), self.schema, strict=False)

    def path(self, served: Set[str]) -> str | None:
        """Returns where to list it. `served` has each API as `group/version`."""
        groups = {name.partition("/")[0] for name in served}
        if self.only_beside and groups.isdisjoint(self.only_beside):
            return None
        names = (f"{self.group}/{version}" for version in self.versions)
        return next((f"/apis/{name}/{self.plural}" for name in names if name in served), None)


APIS = (
    NeighbourApi(_VOLCANO, ("v1beta1",), "PodGroup", "podgroups", volcano.VolcanoGroup),
    NeighbourApi(_VOLCANO, ("v1beta1",), "Queue", "queues", volcano.VolcanoQueue, False),
    NeighbourApi("batch.volcano.sh", ("v1alpha1",), "Job", "jobs", volcano.VolcanoJob),
    NeighbourApi(
        "scheduling.x-k8s.io", ("v1alpha1",), "PodGroup", "podgroups", schedulers.CoschedulingGroup
    ),
    NeighbourApi("scheduling.run.ai", ("v2alpha2",), "PodGroup", "podgroups", schedulers.KaiGroup),
    NeighbourApi(
        _KUBERNETES, ("v1alpha1",), "Workload", "workloads", schedulers.KubernetesWorkload
    ),
    NeighbourApi(
        _KUBERNETES, ("v1beta1", "v1alpha2"), "PodGroup", "podgroups", schedulers.KubernetesGroup
    ),
    NeighbourApi(_KUEUE, _KUEUE_VERSIONS, "Workload", "workloads", kueue.Workload),
    NeighbourApi(_KUEUE, _KUEUE_VERSIONS, "LocalQueue", "localqueues", kueue.LocalQueue),
    NeighbourApi(
        _KUEUE, _KUEUE_VERSIONS, "ClusterQueue", "clusterqueues", kueue.ClusterQueue, False
    ),
    NeighbourApi(
        _KUEUE, _KUEUE_VERSIONS, "ResourceFlavor", "resourceflavors", kueue.ResourceFlavor, False
    ),
    NeighbourApi(
        _KUBERNETES,
        ("v1",),
        "PriorityClass",
        "priorityclasses",
        PriorityClass,
        is_namespaced=False,
        only_beside=(_VOLCANO, _KUEUE),
    ),
    NeighbourApi("karpenter.sh", ("v1",), "NodeClaim", "nodeclaims", NodeClaim, False),
    RESOURCE_CLAIMS := NeighbourApi(
        _DRA, ("v1",), "ResourceClaim", "resourceclaims", dra.ResourceClaim
    ),
    NeighbourApi(
        _DRA, ("v1",), "ResourceClaimTemplate", "resourceclaimtemplates", dra.ResourceClaimTemplate
    ),
    NeighbourApi(_DRA, ("v1",), "DeviceClass", "deviceclasses", dra.DeviceClass, False),
)


class Neighbours:
    """What a set of these objects means for a plan."""

    def __init__(self, objects: Sequence[Neighbour] = (), now: float = 0) -> None:
        self.objects, self._now, self._lookup = objects, now, Lookup(objects)

    @cached_property
    def groups(self) -> Mapping[GroupId, PodGroup]:
        lookup, now = self._lookup, self._now
        return {group.id: group for each in self.objects for group in each.groups(lookup, now)}

    @cached_property
    def expecting(self) -> Sequence[PodGroup]:
        """The groups whose pods may be yet to come, the oldest first."""
        groups = (it for it in self.groups.values() if it.expects_pods or not it.is_admitted)
        return sorted(groups, key=lambda group: (group.created, group.id))

    @cached_property
    def _valid_until(self) -> float:
        return min((group.expects_until for group in self.expecting), default=math.inf)

    def is_valid_at(self, now: float) -> bool:
        return self._now <= now < self._valid_until

    @cached_property
    def priorities(self) -> Mapping[str, int]:
        """By the name of a class. The default has an empty one."""
        classes = self._lookup.all(PriorityClass)
        default = min((it.value for it in classes if it.global_default), default=0)
        return {"": default} | {it.metadata.name: it.value for it in classes}

    @cached_property
    def launched_for(self) -> Mapping[str, frozenset[str]]:
        """By node, the resources for which Karpenter has launched it."""
        return {claim.status.node_name: claim.resources for claim in self._lookup.all(NodeClaim)}


def _without_nulls(value: object) -> object:
    """The API server drops a field that is null, as `labels:` with nothing below it is."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
