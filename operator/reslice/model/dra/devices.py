"""A placement as a DRA device: its name, and the attributes and capacity of NVIDIA's driver."""

import re
from functools import lru_cache
from typing import NamedTuple

from reslice.model.dra import DRIVER
from reslice.model.dra.descriptions import Description
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Instance, Slice
from reslice.model.profiles import variant

STANDARD = "resource.kubernetes.io"
OF_ONE_GPU = ("uuid", "parentUUID", "pciBusID", "pcieRoot", "numaNode")
"""The attributes in which like GPUs differ."""

_SUFFIXES = {"": "", "+me": "-me", "+me.all": "-meall", "+gfx": "-gfx", "-me": "-nome"}
_VARIANTS = {suffix: name for name, suffix in _SUFFIXES.items()}
_NAME = re.compile(
    r"gpu-(\d{1,2})(?:-mig-(\d{1,2})g(\d{1,4})gb(|-me|-meall|-gfx|-nome)-(\d{1,2}))?"
)
_VERSION = re.compile(r"(\d{1,6})(?:\.(\d{1,6}))?(?:\.(\d{1,6}))?")


class Version(NamedTuple):
    major: int
    minor: int
    patch: int

    def __str__(self) -> str:
        return ".".join(map(str, self))

    @staticmethod
    def parse(text: str) -> "Version | None":
        """Reads 610.43.02 and 9.0 alike. Whatever follows the numbers is left out."""
        match = _VERSION.match(text)
        return Version(*map(int, match.groups("0"))) if match else None


Attribute = str | int | Version


class Device(NamedTuple):
    """What a selector sees. A name without a domain is the driver's."""

    attributes: tuple[tuple[str, Attribute], ...]
    capacity: tuple[tuple[str, int], ...]

    def attribute(self, qualified_name: str) -> Attribute | None:
        return dict(self.attributes).get(qualified_name.removeprefix(f"{DRIVER}/"))

    @property
    def of_any_like_gpu(self) -> "Device":
        common = (it for it in self.attributes if it[0].rpartition("/")[2] not in OF_ONE_GPU)
        return Device(tuple(common), self.capacity)


def pool_name(node: str, gpu: int) -> str:
    return f"{node}/gpu-{gpu}"


def device_name(place: Slice) -> str:
    """NVIDIA's names have the minor number and the profile's ID. No selector sees a name."""
    gpu, (profile, start) = place
    if place.instance == WHOLE:
        return f"gpu-{gpu}"
    size = profile.removesuffix(variant(profile)).replace(".", "")
    return f"gpu-{gpu}-mig-{size}{_SUFFIXES[variant(profile)]}-{start}"


def locate(pool: str, device: str) -> tuple[str, Slice] | None:
    """Returns the node and the place of an allocated device, or None if another driver named it."""
    node, place = pool.rpartition("/")[0], _place_of(device)
    return (node, place) if place and pool == pool_name(node, place.gpu) else None


@lru_cache(maxsize=4096)
def _place_of(device: str) -> Slice | None:
    if not (match := _NAME.fullmatch(device)):
        return None
    gpu, compute, memory, suffix, start = match.groups()
    if compute is None:
        return Slice(int(gpu), WHOLE)
    return Slice(int(gpu), Instance(f"{compute}g.{memory}gb{_VARIANTS[suffix]}", int(start)))


def profiles_of(gpu: Gpu) -> list[str]:
    return [*(gpu.grid.by_name if gpu.grid else ()), WHOLE.profile]


@lru_cache(maxsize=1 << 14)
def device_of(gpu: Gpu, description: Description, profile: str) -> Device | None:
    """None if the GPU lacks the profile. A slice has no `uuid`, as it may be made anew."""
    if profile not in profiles_of(gpu):
        return None
    board, is_whole = description.board, profile == WHOLE.profile
    attributes: dict[str, Attribute | None] = {
        "type": "gpu" if is_whole else "mig",
        "profile": None if is_whole else profile,
        "uuid" if is_whole else "parentUUID": gpu.uuid,
        "productName": gpu.model[:64],
        "brand": board.brand,
        "architecture": board.architecture,
        "addressingMode": board.addressing_mode,
        "cudaComputeCapability": Version.parse(board.cuda_compute_capability),
        "driverVersion": Version.parse(board.driver_version),
        "cudaDriverVersion": Version.parse(board.cuda_driver_version),
        f"{STANDARD}/pciBusID": description.pci_bus_id,
        f"{STANDARD}/pcieRoot": description.pcie_root,
        f"{STANDARD}/numaNode": gpu.numa_node,
    }
    known = [(name, it) for name, it in attributes.items() if it is not None and it != ""]
    return Device(tuple(known), tuple(_capacity(gpu, description, profile).items()))


def _capacity(gpu: Gpu, description: Description, profile: str) -> dict[str, int]:
    of_slice = gpu.grid.by_name.get(profile) if gpu.grid else None
    mib = of_slice.memory_mib if of_slice else gpu.memory_mib
    capacity = {"memory": mib << 20} if mib else {}
    for it in (it for it in description.board.profiles if it.profile == profile):
        capacity |= {
            "multiprocessors": it.multiprocessors,
            "copyEngines": it.copy_engines,
            "decoders": it.decoders,
            "encoders": it.encoders,
            "jpegEngines": it.jpeg_engines,
            "ofaEngines": it.ofa_engines,
        }
    return capacity
