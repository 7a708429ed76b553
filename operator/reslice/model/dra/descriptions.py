"""What NVML says of a GPU beyond `Gpu`, and the `status-dra` annotation that carries it.

A closed placement has no attributes, so the planner cannot learn these from the ResourceSlices.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec


class _Fields(msgspec.Struct, rename="camel", frozen=True, omit_defaults=True):
    pass


class Engines(_Fields, frozen=True):
    """What an instance of one profile has."""

    profile: str
    multiprocessors: int = 0
    copy_engines: int = 0
    decoders: int = 0
    encoders: int = 0
    jpeg_engines: int = 0
    ofa_engines: int = 0


class Board(_Fields, frozen=True):
    """What like GPUs have in common. A text is empty where the driver does not tell."""

    brand: str = ""
    architecture: str = ""
    addressing_mode: str = ""
    cuda_compute_capability: str = ""
    driver_version: str = ""
    cuda_driver_version: str = ""
    profiles: tuple[Engines, ...] = ()


class Description(_Fields, frozen=True):
    board: Board = Board()
    pci_bus_id: str = ""
    pcie_root: str = ""


@dataclass(frozen=True, slots=True)
class DraStatus:
    """What an agent reports that serves its node through DRA."""

    gpus: Mapping[int, Description] = field(default_factory=dict)
    reuses_init_devices: bool = False
    """From Kubernetes 1.35, an init container's plain request needs no devices of its own."""
    has_verified_cdi: bool = False
    """The container runtime is known to act on CDI devices."""
    unprepared: Mapping[str, str] = field(default_factory=dict)
    """By UID, why a bound pod cannot be given a device that it was allocated."""


class _Gpu(_Fields, frozen=True):
    board: int
    """A position in `boards`."""
    pci_bus_id: str = ""
    pcie_root: str = ""


class _Stored(_Fields, frozen=True):
    boards: tuple[Board, ...] = ()
    gpus: dict[int, _Gpu] = {}
    reuses_init_devices: bool = False
    has_verified_cdi: bool = False
    unprepared: dict[str, str] = {}


def encode_dra(status: DraStatus) -> str:
    boards = tuple(dict.fromkeys(it.board for it in status.gpus.values()))
    gpus = {
        index: _Gpu(boards.index(it.board), it.pci_bus_id, it.pcie_root)
        for index, it in status.gpus.items()
    }
    flags = status.reuses_init_devices, status.has_verified_cdi
    stored = _Stored(boards, gpus, *flags, dict(sorted(status.unprepared.items())))
    return msgspec.json.encode(stored).decode()


def decode_dra(text: str) -> DraStatus:
    """Raises ValueError."""
    stored = msgspec.json.decode(text, type=_Stored)
    if not all(0 <= gpu.board < len(stored.boards) for gpu in stored.gpus.values()):
        raise ValueError("a GPU refers to a board that is not listed")
    gpus = {
        index: Description(stored.boards[gpu.board], gpu.pci_bus_id, gpu.pcie_root)
        for index, gpu in stored.gpus.items()
    }
    return DraStatus(gpus, stored.reuses_init_devices, stored.has_verified_cdi, stored.unprepared)
