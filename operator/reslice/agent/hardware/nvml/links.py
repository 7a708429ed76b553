"""What a GPU is connected to, and what machine it is in. Every NVML call here blocks.

None of it is essential, and it hardly ever changes. So answers are kept and only added to: an
error takes nothing away from the `hardware` annotation.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, NamedTuple

import pynvml

from reslice.agent.hardware.devices import Device, Reading
from reslice.agent.hardware.nvml.calls import ABSENT, UNSUPPORTED, nvml, unless
from reslice.kube.timing import Retry
from reslice.model.backoff import Backoff
from reslice.model.families import family_of
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE

ASKING_AGAIN = Backoff(first=5, cap=3600)
NVLINK_SCORE = 100
PATH_SCORES = {
    pynvml.NVML_TOPOLOGY_SYSTEM: 10,
    pynvml.NVML_TOPOLOGY_NODE: 20,
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: 30,
    pynvml.NVML_TOPOLOGY_MULTIPLE: 40,
    pynvml.NVML_TOPOLOGY_SINGLE: 50,
    pynvml.NVML_TOPOLOGY_INTERNAL: 60,
}
_SWITCH = "NVSwitch"
_NODE_WORDS = 16
_GUESTS = (
    pynvml.NVML_GPU_VIRTUALIZATION_MODE_PASSTHROUGH,
    pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU,
)


class _Pci(NamedTuple):
    address: str
    bus_id: str


@dataclass(frozen=True, slots=True)
class Wiring:
    """One GPU's own answers."""

    uuid: str = ""
    whole: bool = False
    pci: _Pci | None = None
    numa_node: int | None = None
    architecture: int | None = None
    virtualization: int | None = None
    nvlinks: Mapping[int, str] = field(default_factory=dict)
    """By link that has been seen up: the PCI address at its other end, or a switch."""

    @property
    def address(self) -> str | None:
        return self.pci.address if self.pci else None

    def with_bus_id(self, device: Device) -> Device:
        if device.address is None or self.pci is None:
            return device
        return replace(device, address=replace(device.address, pci_bus_id=self.pci.bus_id or None))

    def applied_to(self, gpu: Gpu) -> Gpu:
        resets = self.architecture == pynvml.NVML_DEVICE_ARCH_AMPERE
        if self.architecture is None and (family := family_of(gpu.model)):
            resets = family.mode_change_needs_reset
        needs_reboot = resets and gpu.grid is not None and self.virtualization in _GUESTS
        return replace(gpu, numa_node=self.numa_node, switch_needs_reboot=needs_reboot)


class WiringWatch:
    """Runs in the GPU's worker, again and again: links come up late after a boot or a reset."""

    def __init__(self) -> None:
        self.known = Wiring()
        self._retry = Retry(ASKING_AGAIN)

    def complete(self, reading: Reading) -> Reading:
        if reading.gpu is None:
            return reading
        uuid, whole = reading.gpu.uuid, WHOLE in reading.layout
        known = self.known if self.known.uuid == uuid else Wiring(uuid)
        if (uuid, whole) != (self.known.uuid, self.known.whole):
            self._retry = Retry(ASKING_AGAIN)
        if not self._retry.seconds_left:
            self.known = _looked_at(reading.gpu.index, replace(known, whole=whole))
            self._retry.fail()
        devices = tuple(map(self.known.with_bus_id, reading.devices))
        return replace(reading, gpu=self.known.applied_to(reading.gpu), devices=devices)


class Paths:
    """The PCIe path of each pair. That query touches two GPUs, so neither's worker makes it."""

    def __init__(self) -> None:
        self.scores: dict[frozenset[str], int] = {}
        """By the two UUIDs."""
        self._asked: set[frozenset[str]] = set()
        self._retry = Retry(ASKING_AGAIN)

    def due(self, gpus: list[Gpu]) -> list[tuple[Gpu, Gpu]]:
        settled = self._asked if self._retry.seconds_left else self.scores
        return [(a, b) for a, b in combinations(gpus, 2) if _pair(a, b) not in settled]

    def trace(self, pairs: list[tuple[Gpu, Gpu]]) -> bool:
        """Returns whether any path was found."""
        for a, b in pairs:
            if (score := _insisting(_path_score, a.index, b.index)) is not None:
                self.scores[_pair(a, b)] = score
            self._asked.add(_pair(a, b))
        self._retry.fail()
        return any(self.scores.get(_pair(a, b)) for a, b in pairs)


def link_scores(
    wirings: list[Wiring], paths: Mapping[frozenset[str], int]
) -> list[tuple[int, ...]]:
    """Each GPU's `links`. NVLinks count only between GPUs whose MIG is off, as only those work."""
    ends: list[Counter[str | None]] = [Counter(wiring.nvlinks.values()) for wiring in wirings]
    rows = [[0] * len(wirings) for _ in wirings]
    for (i, a), (j, b) in combinations(enumerate(wirings), 2):
        # One end is enough: the other may have been read while MIG kept the link down.
        direct = max(ends[i][b.address], ends[j][a.address])
        switched = min(ends[i][_SWITCH], ends[j][_SWITCH])
        nvlinks = direct + switched if a.whole and b.whole else 0
        rows[i][j] = rows[j][i] = paths.get(_pair(a, b), 0) + NVLINK_SCORE * nvlinks
    return [tuple(row) if any(row) else () for row in rows]


def _pair(a: Gpu | Wiring, b: Gpu | Wiring) -> frozenset[str]:
    return frozenset((a.uuid, b.uuid))


def _looked_at(index: int, known: Wiring) -> Wiring:
    handle = _insisting(nvml.nvmlDeviceGetHandleByIndex, index)
    if handle is None:
        return known
    queries = {
        "pci": _pci,
        "numa_node": _numa_node,
        "architecture": nvml.nvmlDeviceGetArchitecture,
        "virtualization": nvml.nvmlDeviceGetVirtualizationMode,
    }
    answers = {
        name: _insisting(query, handle)
        for name, query in queries.items()
        if getattr(known, name) is None
    }
    links = range(pynvml.NVML_NVLINK_MAX_LINKS if known.whole else 0)
    unseen = (link for link in links if link not in known.nvlinks)
    found = {link: end for link in unseen if (end := _insisting(_far_end, handle, link))}
    return replace(known, nvlinks={**known.nvlinks, **found}, **answers)


def _insisting(query: Callable[..., Any], *arguments: Any) -> Any:
    """Asks twice, since a new agent has no earlier answer to fall back on. None without one."""
    for _ in range(2):
        try:
            return query(*arguments)
        except pynvml.NVMLError as error:
            if error.value in ABSENT:
                break
    return None


def _path_score(*indices: int) -> int:
    handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in indices]
    level = unless(UNSUPPORTED, nvml.nvmlDeviceGetTopologyCommonAncestor, *handles)
    return PATH_SCORES.get(level, 0)


def _pci(gpu: Any) -> _Pci | None:
    info = nvml.nvmlDeviceGetPciInfo_v3(gpu)
    address = _address(info)
    return _Pci(address, info.busId) if address else None


def _numa_node(gpu: Any) -> int | None:
    """Not nvmlDeviceGetNumaNodeId: that names the node of the GPU's own memory, without CPUs."""
    words = nvml.nvmlDeviceGetMemoryAffinity(gpu, _NODE_WORDS, pynvml.NVML_AFFINITY_SCOPE_NODE)
    nodes: int = sum(word << 64 * place for place, word in enumerate(words))
    return nodes.bit_length() - 1 if nodes.bit_count() == 1 else None


def _far_end(gpu: Any, link: int) -> str | None:
    if not nvml.nvmlDeviceGetNvLinkState(gpu, link):
        return None
    kind = unless(ABSENT, nvml.nvmlDeviceGetNvLinkRemoteDeviceType, gpu, link)
    if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
        return _SWITCH
    address = _address(unless(ABSENT, nvml.nvmlDeviceGetNvLinkRemotePciInfo, gpu, link))
    # A virtual machine may not see the switches.
    nameless = kind in (None, pynvml.NVML_NVLINK_DEVICE_TYPE_UNKNOWN)
    return address or (_SWITCH if nameless else None)


def _address(info: Any) -> str | None:
    if info is None or info.domain == pynvml.NVML_VALUE_NOT_AVAILABLE_uint.value:
        return None
    return f"{info.domain:x}:{info.bus:x}:{info.device:x}"
