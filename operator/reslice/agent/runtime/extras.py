"""What every container gets beside its GPUs: GPUDirect Storage, MOFED, GDRCopy and IMEX."""

from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from reslice.agent.hardware.driver_root import Root


class Feature(StrEnum):
    GDS = "gds"
    MOFED = "mofed"
    GDRCOPY = "gdrcopy"


class _Needs(NamedTuple):
    module: str
    """The GPU Operator turns the feature on where this kernel module is loaded."""
    nodes: tuple[str, ...]
    files: tuple[str, ...] = ()


_NEEDS = {
    Feature.GDS: _Needs("nvidia_fs", ("/dev/nvidia-fs*",), ("/run/udev", "/etc/cufile.json")),
    Feature.MOFED: _Needs("nvidia_fs", ("/dev/infiniband/uverbs*", "/dev/infiniband/rdma_cm")),
    Feature.GDRCOPY: _Needs("gdrdrv", ("/dev/gdrdrv",)),
}
IMEX = "imex-channel"


class Extra(NamedTuple):
    """A CDI device, with the class and the name that NVIDIA's plugin gives it."""

    class_: str
    name: str
    nodes: tuple[str, ...]
    files: tuple[str, ...] = ()
    """Of the driver's root."""


def loaded_modules(kernel_root: Path) -> set[str]:
    lines = Root(kernel_root).text("/proc/modules").splitlines()
    return {line.partition(" ")[0] for line in lines}


def enabled(chosen: Mapping[Feature, bool], modules: Collection[str]) -> tuple[Feature, ...]:
    return tuple(it for it, needs in _NEEDS.items() if chosen.get(it, needs.module in modules))


def extras_of(
    features: Iterable[Feature], imex_channels: Iterable[int], driver: Root, dev: Root
) -> tuple[Extra, ...]:
    """Those whose device nodes exist. A node that lacks one still serves its GPUs."""
    extras = []
    for feature in features:
        nodes = tuple(node for pattern in _NEEDS[feature].nodes for node in dev.glob(pattern))
        extras.append(
            Extra(feature, "all", nodes, tuple(filter(driver.has, _NEEDS[feature].files)))
        )
    for channel in imex_channels:
        node = f"/dev/nvidia-caps-imex-channels/channel{channel}"
        extras.append(Extra(IMEX, str(channel), (node,) if dev.has(node) else ()))
    return tuple(extra for extra in extras if extra.nodes)
