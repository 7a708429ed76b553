"""Reads requests by memory and cores from a pod, in our names and in Volcano's."""

import difflib
import re
from collections.abc import Mapping
from typing import NamedTuple

from reslice.model.hardware import MAX_GPUS
from reslice.model.quantities import amounts
from reslice.model.records import Json
from reslice.model.requests import (
    ALL_CORES,
    ANY_GPU,
    MAX_CONTAINERS,
    OWN_PREFIX,
    VOLCANO_PREFIX,
    ContainerRequest,
    GpuFilter,
    MemoryRequest,
)
from reslice.model.text import listed, printable, quoted
from reslice.planning.sizing import ImpossibleError
from reslice.planning.sizing.packing import Devices

MEMORY, CORES, COUNT = (OWN_PREFIX + name for name in ("memory", "cores", "count"))
V_MEMORY, V_PERCENT, V_CORES, V_COUNT = (
    VOLCANO_PREFIX + name for name in ("memory", "memory-percentage", "cores", "number")
)
MODE_ANNOTATION = f"{VOLCANO_PREFIX}mode"
_FILTER_ANNOTATIONS = {
    "types": "nvidia.com/use-gputype",
    "not_types": "nvidia.com/nouse-gputype",
    "uuids": f"{VOLCANO_PREFIX}use-gpuuuid",
    "not_uuids": f"{VOLCANO_PREFIX}nouse-gpuuuid",
}
_MODES = {"": Devices.ANY, "mig": Devices.SLICES, "hami-core": Devices.GPUS, "mps": Devices.GPUS}
_MIB = 1 << 20
_MOST = {
    MEMORY: 1 << 60,
    CORES: ALL_CORES,
    COUNT: MAX_GPUS * 8,
    V_MEMORY: _MIB - 1,
    V_PERCENT: 100,
    V_CORES: ALL_CORES,
    V_COUNT: MAX_GPUS * 8,
}
_MEANINGS = {
    MEMORY: "a number of bytes with a unit, such as 12Gi",
    V_MEMORY: "a whole number of MiB without a unit, such as 12288",
    **dict.fromkeys((CORES, V_CORES, V_PERCENT), "a whole percentage up to 100, such as 30"),
    **dict.fromkeys((COUNT, V_COUNT), f"a whole number of devices up to {_MOST[COUNT]}"),
}


class Reading(NamedTuple):
    """What a pod asks for."""

    request: MemoryRequest | None
    devices: Devices
    warnings: list[str]


def is_translatable(resource: str) -> bool:
    return resource.startswith((OWN_PREFIX, VOLCANO_PREFIX))


def written_in(container: Json) -> dict[str, str]:
    """The container's request by memory, as the API server spells it."""
    resources = container.get("resources") or {}
    limits, requests = resources.get("limits") or {}, resources.get("requests") or {}
    return {name: str(n) for name, n in (requests | limits).items() if is_translatable(name)}


def read_request(pod: Json, memory_factor: int) -> Reading:
    """`memory_factor` is Volcano's `gpuMemoryFactor`. Raises ImpossibleError."""
    spec, notes = pod["spec"], pod["metadata"].get("annotations") or {}
    asked, warnings, names = [], [], set[str]()
    for container in spec.get("initContainers") or ():
        if written := written_in(container):
            warnings.append(_in_init_container(container["name"], written))
    for container in spec["containers"]:
        numbers = _numbers(container)
        names |= numbers.keys()
        if each := _own(container["name"], numbers) or _volcano(container["name"], numbers):
            asked.append(each)
        elif any(numbers.values()) and 0 not in (numbers.get(COUNT), numbers.get(V_COUNT)):
            warnings.append(
                f"container {container['name']} gets no GPU: as with Volcano, "
                f"that takes {V_COUNT} or {V_MEMORY}"
            )
    if not asked:
        return Reading(None, Devices.ANY, warnings)
    is_volcano = any(name.startswith(VOLCANO_PREFIX) for name in names)
    if is_volcano and any(name.startswith(OWN_PREFIX) for name in names):
        raise ImpossibleError(f"use either {OWN_PREFIX}* or {VOLCANO_PREFIX}* in one pod")
    if len(asked) > MAX_CONTAINERS:
        raise ImpossibleError(
            f"{len(asked)} containers ask by memory, and at most {MAX_CONTAINERS} may"
        )
    devices = _devices(notes)
    if is_volcano:
        asked = [_as_volcano_means_it(each, devices, memory_factor) for each in asked]
    request = MemoryRequest(containers=tuple(asked), gpus=_filter(notes), volcano=is_volcano)
    return Reading(request, devices, warnings + _misspellings(request.gpus))


def _in_init_container(name: str, written: Mapping[str, str]) -> str:
    if own := [resource for resource in written if resource.startswith(OWN_PREFIX)]:
        raise ImpossibleError(
            f"init container {name} asks for {printable(own[0])}, which only ordinary "
            "containers may"
        )
    return f"init container {name} gets no GPU: as with Volcano, its request is ignored"


def _numbers(container: Json) -> dict[str, int]:
    numbers, requests = {}, (container.get("resources") or {}).get("requests") or {}
    where = f"container {container['name']}"
    for name, text in written_in(container).items():
        if name not in _MOST:
            close = difflib.get_close_matches(name, _MOST, 1, 0)[0]
            raise ImpossibleError(f"{where}: {quoted(name)} is unknown; did you mean {close}?")
        # As thousandths, since a plain amount is rounded up.
        number, fraction = divmod(amounts({"cpu": text})["cpu"], 1000)
        if name == MEMORY and number >= _MIB:
            number, fraction = number + bool(fraction), 0  # 1.1Gi is no whole number of bytes.
        if fraction or not 0 <= number <= _MOST[name] or (name == MEMORY and 0 < number < _MIB):
            raise ImpossibleError(
                f"{where}: {name} is {printable(text, 40)}, but must be {_MEANINGS[name]}"
            )
        if amounts({name: requests.get(name, text)})[name] != number:
            raise ImpossibleError(f"{where}: the request and the limit of {name} differ")
        numbers[name] = number
    return numbers


def _own(container: str, numbers: Mapping[str, int]) -> ContainerRequest | None:
    mib, cores = -(-numbers.get(MEMORY, 0) // _MIB), numbers.get(CORES, 0)
    count = numbers.get(COUNT, 1 if mib or cores else 0)
    if not count:
        return None
    percent = 0 if mib or cores else 100
    return ContainerRequest(
        container=container, count=count, memoryMiB=mib, memory_percent=percent, cores=cores
    )


def _volcano(container: str, numbers: Mapping[str, int]) -> ContainerRequest | None:
    mib, cores = numbers.get(V_MEMORY, 0), numbers.get(V_CORES, 0)
    count = numbers.get(V_COUNT, 1 if mib else 0)
    if not count:
        return None
    percent = numbers.get(V_PERCENT) or (0 if mib else 100)
    mib = 0 if percent else mib
    return ContainerRequest(
        container=container, count=count, memoryMiB=mib, memory_percent=percent, cores=cores
    )


def _as_volcano_means_it(
    each: ContainerRequest, devices: Devices, memory_factor: int
) -> ContainerRequest:
    """In its MIG mode, Volcano judges a slice by memory alone."""
    cores = 0 if devices == Devices.SLICES else each.cores
    return each.model_copy(update={"memory_mib": each.memory_mib * memory_factor, "cores": cores})


def _devices(notes: Mapping[str, str]) -> Devices:
    mode = notes.get(MODE_ANNOTATION, "").strip().lower()
    if mode not in _MODES:
        known = listed(filter(None, _MODES))
        raise ImpossibleError(f"{MODE_ANNOTATION} is {quoted(mode)}, but must be one of {known}")
    return _MODES[mode]


def _filter(notes: Mapping[str, str]) -> GpuFilter:
    if notes.keys().isdisjoint(_FILTER_ANNOTATIONS.values()):
        return ANY_GPU

    def items(key: str) -> tuple[str, ...]:
        parts = [part for line in notes.get(key, "").splitlines() for part in line.split(",")]
        # Volcano does not trim a type, and a space tells "A10 " from an A100.
        found = tuple(part if "type" in key else part.strip() for part in parts if part.strip())
        if len(found) > 128 or any(len(item) > 128 for item in found):
            raise ImpossibleError(f"{key} may list up to 128 items of up to 128 characters")
        return found

    return GpuFilter(**{field: items(key) for field, key in _FILTER_ANNOTATIONS.items()})


def _misspellings(gpus: GpuFilter) -> list[str]:
    """An exclusion that can match nothing would otherwise be lost in silence."""
    odd = [
        *(t for t in (*gpus.types, *gpus.not_types) if not re.fullmatch(r"[-\w ./]+", t, re.ASCII)),
        *(u for u in (*gpus.uuids, *gpus.not_uuids) if not re.fullmatch("GPU-[-0-9a-z]+", u)),
    ]
    return [
        f"{quoted(item, 48)} is no GPU's type or UUID; separate them by commas" for item in odd[:3]
    ]
