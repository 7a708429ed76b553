"""What the objects of schedulers, queues and autoscalers have in common.

As in `pod_object.py`, msgspec fills in the fields that are named, and passes over all others.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Annotated, Any, NamedTuple, TypeVar

from msgspec import Meta, Struct

from reslice.model import pod_object
from reslice.model.durations import seconds_of
from reslice.model.limits import MAX_EXPECTED_PODS
from reslice.model.memberships import GroupId, System
from reslice.model.pod_object import Labels, PodObject, PodSpec, Toleration
from reslice.model.pods import pod_of
from reslice.model.selectors import Selector

Count = Annotated[int, Meta(ge=0, lt=2**31)]


class Fields(Struct, rename="camel", frozen=True, gc=False):
    pass


class Owner(Fields, frozen=True):
    name: str = ""
    uid: str = ""
    controller: bool = False


class Metadata(Fields, frozen=True):
    name: str
    namespace: str = ""
    uid: str = ""
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    owner_references: tuple[Owner, ...] = ()

    @property
    def controller(self) -> Owner:
        return next((owner for owner in self.owner_references if owner.controller), Owner())


def devices_in(requests: Mapping[str, int]) -> dict[str, int]:
    return {name: amount for name, amount in requests.items() if "/" in name}


class _TemplateMetadata(Fields, frozen=True):
    labels: Labels | None = None


class Template(Fields, frozen=True):
    metadata: _TemplateMetadata | None = None
    spec: PodSpec = PodSpec()

    def pod(self, name: str, namespace: str, spec: PodSpec) -> PodObject:
        labels = self.metadata.labels if self.metadata else None
        return PodObject(pod_object.Metadata(name, namespace, labels=labels), spec)

    def devices(self) -> dict[str, int]:
        """Returns its extended resources. Raises ValueError if no pod could be made from it."""
        try:
            return devices_in(pod_of(self.pod("", "", self.spec)).requests)
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"a pod template has a malformed affinity ({error!r})") from None


def check_templates(counted: Iterable[tuple[Template, int]]) -> None:
    count = sum(count for template, count in counted if template.devices())
    if count > MAX_EXPECTED_PODS:
        raise ValueError(
            f"it has {count:,} pods with devices, and reslice carves ahead for at most "
            f"{MAX_EXPECTED_PODS:,}"
        )


class Together(NamedTuple):
    """Pods with an equal value must all be in one domain."""

    name: str
    topology_key: str = ""
    """Each value of this label is a domain."""
    selectors: tuple[Selector, ...] = ()
    """Or else each of these is, the preferred first."""


class PodSet(NamedTuple):
    """Pods that a controller will make once their group is admitted."""

    role: str
    template: Template
    size: int
    node_selector: Mapping[str, str | int] = {}
    """What admission will add to the template, like `tolerations`."""
    tolerations: tuple[Toleration, ...] = ()
    together: tuple[Together, ...] = ()
    """The widest domain first."""
    part: tuple[str, int] | None = None
    """A topology key, and how many pods at a time must share a value of it."""


class PodGroup(NamedTuple):
    """A gang as its system describes it."""

    id: GroupId
    size: int
    """How many pods must run at once. Those that have succeeded are taken off."""
    roles: Mapping[str, int] = {}
    """How many of each role must be among them."""
    refusal: str = ""
    """Why its queue would not admit it, whatever was carved."""
    pod_sets: tuple[PodSet, ...] = ()
    """Its minimum, while pods are yet to be made."""
    total: Mapping[str, int] = {}
    """The extended resources that they will ask for together, if their templates are not known."""
    is_admitted: bool = True
    expects_until: float = math.inf
    """After this, a pod that is missing has finished rather than not been made."""
    priority_class: str = ""
    created: float = 0
    owner: str = ""
    """The UID of its controller. Kueue and Volcano may each have a group for one job."""

    @property
    def expects_pods(self) -> bool:
        return bool(self.pod_sets or self.total)

    @property
    def most_expected(self) -> int:
        return max(self.size, min(sum(self.total.values()), MAX_EXPECTED_PODS))


class Neighbour(Fields, frozen=True):
    """An object of any of these APIs."""

    metadata: Metadata

    @property
    def name(self) -> str:
        """With its namespace, if it has one."""
        return f"{self.metadata.namespace}/{self.metadata.name}".removeprefix("/")

    def groups(self, others: "Lookup", now: float) -> Iterator[PodGroup]:
        """Yields the gangs that it describes."""
        yield from ()

    def group(self, system: System, size: int, name: str = "") -> PodGroup:
        metadata = self.metadata
        return PodGroup(
            GroupId(system, metadata.namespace, name or metadata.name),
            size,
            created=seconds_of(metadata.creation_timestamp),
            owner=metadata.controller.uid,
        )


_N = TypeVar("_N", bound=Neighbour)
_T = TypeVar("_T")


class Lookup:
    """Finds the objects that another one refers to."""

    def __init__(self, objects: Iterable[Neighbour]) -> None:
        self._by_type: dict[type, dict[tuple[str, str], Neighbour]] = {}
        for each in objects:
            key = each.metadata.namespace, each.metadata.name
            self._by_type.setdefault(type(each), {})[key] = each
        self._known: dict[object, Any] = {}

    def get(self, kind: type[_N], name: str, namespace: str = "") -> _N | None:
        found = self._by_type.get(kind, {}).get((namespace, name))
        return found if isinstance(found, kind) else None

    def all(self, kind: type[_N]) -> list[_N]:
        return [each for each in self._by_type.get(kind, {}).values() if isinstance(each, kind)]

    def recall(self, compute: Callable[["Lookup"], _T]) -> _T:
        """Returns `compute(self)`, which is worked out only once."""
        if compute not in self._known:
            self._known[compute] = compute(self)
        known: _T = self._known[compute]
        return known


class PriorityClass(Neighbour, frozen=True):
    """A template only names its class. The API server fills in the value as it makes the pod."""

    value: int = 0
    global_default: bool = False
