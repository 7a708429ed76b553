"""How the GPUs of some common machines are connected."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

Topology = Literal["pcie", "bridges", "cube-mesh", "nvswitch"]

NVSWITCH = -1
_CUBE_MESH = (
    (1, 2, 3, 3, 4, 4),
    (0, 2, 2, 3, 5, 5),
    (0, 1, 1, 3, 3, 6),
    (0, 0, 1, 2, 2, 7),
    (0, 0, 5, 6, 7, 7),
    (1, 1, 4, 6, 6, 7),
    (2, 4, 5, 5, 7, 7),
    (3, 4, 4, 5, 6, 6),
)
"""A DGX-1 with V100s."""


class Port(NamedTuple):
    """Where a GPU is plugged in."""

    numa_node: int
    host_bridge: int
    pcie_switch: int
    nvlinks: Sequence[int]
    """The index of the GPU at the other end of each, or `NVSWITCH`."""


def ports(topology: Topology, count: int) -> list[Port]:
    """Half of the GPUs on each of two sockets, and two to a PCIe switch."""
    if topology == "cube-mesh" and count != len(_CUBE_MESH):
        raise ValueError(f"a cube mesh has {len(_CUBE_MESH)} GPUs, not {count}")
    nvlinks: dict[Topology, Callable[[int], Sequence[int]]] = {
        "pcie": lambda _: (),
        "bridges": lambda gpu: [gpu ^ 1] * 12 if gpu ^ 1 < count else (),
        "cube-mesh": _CUBE_MESH.__getitem__,
        "nvswitch": lambda _: [NVSWITCH] * 12,
    }
    per_bridge = 4 if topology == "cube-mesh" else 2
    return [
        Port(2 * gpu // count, gpu // per_bridge, gpu // 2, nvlinks[topology](gpu))
        for gpu in range(count)
    ]
