"""How a pod says which gang it belongs to, under each scheduler and queueing system."""

from collections.abc import Iterator, Mapping
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

import msgspec

from reslice.model.pod_object import PodSpec


class System(StrEnum):
    """Each value is what messages call a group of that system."""

    VOLCANO = "Volcano PodGroup"
    COSCHEDULING = "coscheduling PodGroup"
    KAI = "KAI PodGroup"
    YUNIKORN = "YuniKorn application"
    KUBERNETES = "Kubernetes pod group"
    KUEUE = "Kueue Workload"


class GroupId(NamedTuple):
    system: System
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.system} {self.namespace}/{self.name}"


class Membership(NamedTuple):
    group: GroupId
    role: str = ""
    """Its task, subgroup or pod set."""
    replica: str = ""
    """Each replica of a group is a gang of its own."""
    size: int = 0
    """The group's minimum, if the pod itself states it."""
    is_placeholder: bool = False
    """It is one of YuniKorn's, which asks in the place of a member."""


class _Marks(NamedTuple):
    """Keys of labels or annotations. The first that a pod has counts."""

    system: System
    names: tuple[str, ...]
    roles: tuple[str, ...] = ()


_TASK_GROUP = "yunikorn.apache.org/task-group-name"
_KUEUE_GROUP = "kueue.x-k8s.io/pod-group-name"
_MARKS = (
    _Marks(System.VOLCANO, ("scheduling.k8s.io/group-name",), ("volcano.sh/task-spec",)),
    _Marks(System.COSCHEDULING, ("scheduling.x-k8s.io/pod-group",)),
    _Marks(System.KAI, ("pod-group-name",), ("kai.scheduler/subgroup-name",)),
    _Marks(
        System.KUEUE,
        ("kueue.x-k8s.io/workload", _KUEUE_GROUP),
        ("kueue.x-k8s.io/podset", "kueue.x-k8s.io/role-hash"),
    ),
)
_APPLICATION = ("yunikorn.apache.org/app-id", "applicationId", "spark-app-selector")
KEYS = frozenset([_TASK_GROUP, *(key for marks in _MARKS for key in marks.names)])
"""A pod with none of these labels and annotations is in a group only by its spec."""


def memberships(namespace: str, marks: Mapping[str, str], spec: PodSpec) -> Iterator[Membership]:
    """Yields a scheduler's group before a queue's. `marks` are the labels and the annotations."""

    def first(keys: tuple[str, ...]) -> str:
        return next(filter(None, map(marks.get, keys)), "")

    if (ref := spec.workload_ref) and ref.name:
        group = GroupId(System.KUBERNETES, namespace, f"{ref.name}/{ref.pod_group}")
        yield Membership(group, replica=ref.pod_group_replica_key)
    if spec.scheduling_group and (name := spec.scheduling_group.pod_group_name):
        yield Membership(GroupId(System.KUBERNETES, namespace, name))
    if (role := marks.get(_TASK_GROUP)) and (name := first(_APPLICATION)):
        yield Membership(
            GroupId(System.YUNIKORN, namespace, name),
            role,
            size=_size_of_task_groups(marks.get("yunikorn.apache.org/task-groups", "")),
            is_placeholder=marks.get("yunikorn.apache.org/placeholder") == "true",
        )
    for system, names, roles in _MARKS:
        if name := first(names):
            total = marks.get("kueue.x-k8s.io/pod-group-total-count", "").strip()
            is_stated = system is System.KUEUE and total.isdecimal() and len(total) < 10
            size = int(total) if is_stated else 0
            yield Membership(GroupId(system, namespace, name), first(roles), size=size)


class _TaskGroup(msgspec.Struct, rename="camel"):
    min_member: int = 0


@lru_cache(maxsize=256)
def _size_of_task_groups(text: str) -> int:
    try:
        return sum(it.min_member for it in msgspec.json.decode(text, type=list[_TaskGroup]))
    except (ValueError, RecursionError):
        return 0  # YuniKorn makes no placeholders then.
