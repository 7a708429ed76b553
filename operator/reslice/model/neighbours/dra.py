"""ResourceClaims, their templates, and DeviceClasses."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from msgspec import Meta, field

from reslice.model.dra import DRIVER
from reslice.model.dra.devices import locate
from reslice.model.layouts import Slice
from reslice.model.neighbours.objects import Count, Fields, Neighbour
from reslice.model.pod_object import Quantities
from reslice.model.quantities import amounts
from reslice.model.text import printable

_AT_MOST_32 = Meta(max_length=32)
_CONFIG_KINDS = ("GpuConfig", "MigDeviceConfig")
_DEFAULT_SHARING = {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Default"}}


class _Cel(Fields, frozen=True):
    expression: str


class _Selector(Fields, frozen=True):
    cel: _Cel


class _Capacity(Fields, frozen=True):
    requests: Quantities = field(default_factory=dict)


class SubRequest(Fields, frozen=True):
    """A request's `exactly`, or one of its `firstAvailable`."""

    device_class_name: str
    name: str = ""
    selectors: Annotated[tuple[_Selector, ...], _AT_MOST_32] = ()
    allocation_mode: str = "ExactCount"
    count: Count = 1
    admin_access: bool = False
    capacity: _Capacity = _Capacity()

    def __post_init__(self) -> None:
        amounts(self.capacity.requests)

    @property
    def expressions(self) -> Iterator[str]:
        """Of a device that is not shared, a request for capacity is one more selector."""
        yield from (selector.cel.expression for selector in self.selectors)
        for qualified, amount in amounts(self.capacity.requests).items():
            domain, _, name = qualified.rpartition("/")
            yield f"device.capacity[{domain or DRIVER!r}][?{name!r}].orValue(-1) >= {amount}"


class DeviceRequest(Fields, frozen=True):
    name: str
    exactly: SubRequest | None = None
    first_available: Annotated[tuple[SubRequest, ...], Meta(max_length=8)] = ()

    def __post_init__(self) -> None:
        if bool(self.exactly) == bool(self.first_available):
            raise ValueError(f"request {self.name} needs either exactly or firstAvailable")

    @property
    def options(self) -> tuple[SubRequest, ...]:
        return (self.exactly,) if self.exactly else self.first_available


class Constraint(Fields, frozen=True):
    requests: tuple[str, ...] = ()
    match_attribute: str = ""
    distinct_attribute: str = ""


class _Opaque(Fields, frozen=True):
    driver: str = ""
    parameters: Any = None


class Config(Fields, frozen=True):
    opaque: _Opaque = _Opaque()


def refusal_of(configs: Iterable[Config]) -> str | None:
    """Says what these ask of our driver that it does not do. NVIDIA's defaults ask for nothing."""
    for asked in (it.opaque.parameters for it in configs if it.opaque.driver == DRIVER):
        given = asked if isinstance(asked, dict) else {}
        kind, sharing = printable(str(given.get("kind")), 40), given.get("sharing") or {}
        if kind not in _CONFIG_KINDS:
            return f"reslice does not implement configuration of the kind {kind}"
        if unknown := given.keys() - {"apiVersion", "kind", "sharing"}:
            return f"reslice does not implement {printable(min(unknown), 40)} of a {kind}"
        if not isinstance(sharing, dict) or _DEFAULT_SHARING | sharing != _DEFAULT_SHARING:
            return f"reslice implements no sharing of a {kind} but the default time slicing"
    return None


class DeviceClaim(Fields, frozen=True):
    requests: Annotated[tuple[DeviceRequest, ...], _AT_MOST_32] = ()
    constraints: Annotated[tuple[Constraint, ...], _AT_MOST_32] = ()
    config: tuple[Config, ...] = ()


class _ClaimSpec(Fields, frozen=True):
    devices: DeviceClaim = DeviceClaim()


class Result(Fields, frozen=True):
    """One allocated device."""

    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool = False

    @property
    def location(self) -> tuple[str, Slice] | None:
        return locate(self.pool, self.device) if self.driver == DRIVER else None


class _AllocatedDevices(Fields, frozen=True):
    results: tuple[Result, ...] = ()
    config: tuple[Config, ...] = ()
    """The claim's and its classes'."""


class _Allocation(Fields, frozen=True):
    devices: _AllocatedDevices = _AllocatedDevices()


class _Consumer(Fields, frozen=True):
    uid: str = ""


class _ClaimStatus(Fields, frozen=True):
    allocation: _Allocation | None = None
    reserved_for: tuple[_Consumer, ...] = ()


class DraObject(Neighbour, frozen=True):
    """An object of the API `resource.k8s.io`."""


class ResourceClaim(DraObject, frozen=True):
    spec: _ClaimSpec = _ClaimSpec()
    status: _ClaimStatus = _ClaimStatus()

    @property
    def results(self) -> list[Result]:
        """The devices of our driver's name that it has been allocated."""
        allocation = self.status.allocation
        return (
            [it for it in allocation.devices.results if it.driver == DRIVER] if allocation else []
        )

    @property
    def held(self) -> list[tuple[str, Slice]]:
        """Each of ours that no other claim can have meanwhile, after its node."""
        return [at for it in self.results if not it.admin_access and (at := it.location)]

    @property
    def consumers(self) -> list[str]:
        return [consumer.uid for consumer in self.status.reserved_for]


class _TemplateSpec(Fields, frozen=True):
    spec: _ClaimSpec = _ClaimSpec()


class ResourceClaimTemplate(DraObject, frozen=True):
    spec: _TemplateSpec = _TemplateSpec()


class _ClassSpec(Fields, frozen=True):
    selectors: Annotated[tuple[_Selector, ...], _AT_MOST_32] = ()
    config: tuple[Config, ...] = ()
    extended_resource_name: str = ""


class DeviceClass(DraObject, frozen=True):
    spec: _ClassSpec = _ClassSpec()

    @property
    def expressions(self) -> tuple[str, ...]:
        return tuple(selector.cel.expression for selector in self.spec.selectors)
