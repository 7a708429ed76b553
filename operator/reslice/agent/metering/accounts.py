"""The node's containers, how much memory each may use, and what NVML shows that it uses."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from reslice.agent.hardware.devices import ProcessMemory, Reading
from reslice.agent.metering.processes import Origin, Sighting
from reslice.agent.state.usage import Allowance
from reslice.kube.events import Subject
from reslice.model.layouts import Slice
from reslice.model.names import MEMORY_LIMIT_ANNOTATION
from reslice.model.quantities import amounts
from reslice.model.records import Json
from reslice.model.shares import MAX_MEBIBYTES, Enforcement, Rule
from reslice.model.text import quoted

_STATUSES = ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")
_STATIC_UID = "kubernetes.io/config.mirror"
_LONGEST_QUANTITY = 40
STALE_SECONDS = 15
"""Three passes of an idle agent."""


class Container(NamedTuple):
    """One run of it: a restart makes another."""

    pod: Subject
    name: str
    origin: Origin


class Limit(NamedTuple):
    mib: int
    resource: str
    rule: Rule | None
    remark: str = ""
    """What became of the pod's annotation."""

    @property
    def kills(self) -> bool:
        return self.rule is not None and self.rule.enforcement == Enforcement.KILL


Limits = dict[tuple[Container, str], Limit]
"""By container and device UUID."""


def running_in(pod: Json) -> Iterator[Container]:
    metadata = pod["metadata"]
    subject = Subject("Pod", metadata["namespace"], metadata["name"], metadata["uid"])
    uid = _annotation(pod, _STATIC_UID) or subject.uid
    for status in (s for key in _STATUSES for s in pod.get("status", {}).get(key) or ()):
        if "running" in (status.get("state") or {}):
            container_id = status.get("containerID", "").rpartition("://")[2]
            yield Container(subject, status["name"], Origin(uid, container_id))


def limits_of(pods: Iterable[Json], allowances: Iterable[Allowance]) -> Limits:
    granted: dict[tuple[str, str], list[Allowance]] = {}
    for allowance in allowances:
        if allowance.mib:  # Otherwise the device's memory is unknown.
            granted.setdefault((allowance.pod_uid, allowance.container), []).append(allowance)
    return {
        (container, allowance.uuid): _limit(allowance, _annotation(pod, MEMORY_LIMIT_ANNOTATION))
        for pod in pods
        for container in running_in(pod)
        for uid in {container.pod.uid, container.origin.pod_uid}
        for allowance in granted.get((uid, container.name), ())
    }


def _annotation(pod: Json, key: str) -> str | None:
    value: str | None = (pod["metadata"].get("annotations") or {}).get(key)
    return value


def _limit(allowance: Allowance, written: str | None) -> Limit:
    rule = allowance.rule
    limit = Limit(allowance.mib, allowance.resource, rule)
    if written is None or rule is None:
        return limit
    if not rule.allow_overcommit:
        cause = f"SharingPolicy {rule.policy} does not set allowOvercommit"
    elif (mib := _mebibytes(written)) is None:
        cause = f"{quoted(written)} is not a quantity such as 12Gi"
    elif mib < allowance.mib:
        cause = f"{quoted(written)} is less than the allowance"
    else:
        return limit._replace(mib=mib, remark=f"{MEMORY_LIMIT_ANNOTATION} sets that allowance.")
    return limit._replace(remark=f"{MEMORY_LIMIT_ANNOTATION} is ignored: {cause}.")


def _mebibytes(text: str) -> int | None:
    if len(text) > _LONGEST_QUANTITY:
        return None
    try:
        return min(amounts({"memory": text.strip()})["memory"] >> 20, MAX_MEBIBYTES)
    except ValueError:
        return None


class DeviceSample(NamedTuple):
    """A device, at one reading."""

    place: Slice
    uuid: str
    resource: str
    read_at: float
    figures: tuple[ProcessMemory, ...] | None
    """None if the reading failed, or NVML would not list the processes."""
    utilisation: int | None = None

    def is_fresh(self, now: float) -> bool:
        return self.figures is not None and now - self.read_at <= STALE_SECONDS


class Charge(NamedTuple):
    sighting: Sighting
    figure: ProcessMemory

    @property
    def mib(self) -> int:
        return self.figure.mib or 0


@dataclass(frozen=True, slots=True)
class Account:
    """What one container has of one device."""

    container: Container
    device: DeviceSample
    charges: tuple[Charge, ...] = ()
    limit: Limit | None = None

    @property
    def key(self) -> tuple[Container, str]:
        return self.container, self.device.uuid

    @property
    def mib(self) -> int:
        return sum(charge.mib for charge in self.charges)


@dataclass(frozen=True, slots=True)
class MemoryUse:
    accounts: tuple[Account, ...] = ()
    unattributed: tuple[tuple[DeviceSample, int], ...] = ()
    """Every device, with the MiB of processes that are in no known container."""


def device_samples(readings: Iterable[Reading]) -> list[DeviceSample]:
    return [
        DeviceSample(
            device.place,
            device.uuids[0],
            device.resource,
            reading.begun_at,
            None if reading.error or device.processes is None else device.memory,
            reading.utilisation,
        )
        for reading in readings
        for device in reading.devices
        if device.uuids
    ]


def memory_use(
    devices: Iterable[DeviceSample],
    sightings: Mapping[int, Sighting],
    containers: Iterable[Container],
    limits: Limits,
) -> MemoryUse:
    known = {container.origin: container for container in containers}
    accounts: list[Account] = []
    unattributed = []
    for device in devices:
        charged: dict[Container, list[Charge]] = {c: [] for c, u in limits if u == device.uuid}
        others = 0
        for figure, sighting in _sighted(device, sightings):
            if sighting and (container := known.get(sighting.process.origin)):
                charged.setdefault(container, []).append(Charge(sighting, figure))
            else:
                others += figure.mib or 0
        unattributed.append((device, others))
        accounts += (
            Account(container, device, tuple(charges), limits.get((container, device.uuid)))
            for container, charges in charged.items()
        )
    return MemoryUse(tuple(accounts), tuple(unattributed))


def _sighted(
    device: DeviceSample, sightings: Mapping[int, Sighting]
) -> Iterator[tuple[ProcessMemory, Sighting | None]]:
    for figure in device.figures or ():
        sighting = sightings.get(figure.pid)
        # A process that is younger than the reading may have inherited the PID that NVML meant.
        yield figure, sighting if sighting and sighting.started_by <= device.read_at else None
