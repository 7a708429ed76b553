"""What is reserved of one shared device, and whether more fits. The rules are Volcano's."""

from functools import lru_cache
from typing import NamedTuple

from reslice.model.hardware import Gpu
from reslice.model.layouts import Instance
from reslice.model.requests import ALL_CORES, VOLCANO_SHARERS, ContainerRequest, Need
from reslice.model.shares import Shape
from reslice.model.text import counted
from reslice.planning.gpus.spaces import CREATED, TROUBLED
from reslice.planning.sharing.stock import Load, SharedDevice


class Device(NamedTuple):
    gpu: Gpu
    """Without what tells it from others of its model, so that they share one `Occupancy`."""
    instance: Instance
    shape: Shape
    usable_mib: int

    def need(self, ask: ContainerRequest) -> Need | None:
        return ask.need(self.gpu, self.instance, self.usable_mib)

    def unfitness(self, ask: ContainerRequest) -> str | None:
        """Why not even its empty shares would do. A name's unit can differ by node, and change."""
        if not (need := self.need(ask)):
            return f"is too small, with {self.usable_mib} usable MiB"
        shape = self.shape
        if (need.mib > ask.shares * shape.mib) if shape.by_memory else (ask.shares > 1):
            unit = (
                f"has shares of {shape.mib} MiB" if shape.by_memory else "is not shared by memory"
            )
            return f"{unit}, and the pod was sized for other shares"
        return None


class Occupancy:
    """Never changed, and made only by `occupancy`. A plain pod counts with its allowance."""

    def __init__(self, device: Device, stock: SharedDevice, load: Load) -> None:
        shape, plain = device.shape, max(stock.total - stock.free - load.shares, 0)
        self.device, self._stock, self._cores = device, stock, load.cores
        # Nothing tells how many pods hold the plain shares of memory.
        self._sharers = load.sharers + (min(plain, 1) if shape.by_memory else plain)
        self._mib = load.mib + plain * shape.mib
        self._free_mib = max(device.usable_mib - self._mib, 0)
        if shape.by_memory:
            self._free_mib = min(self._free_mib, stock.free * shape.mib)

    def objection(self, ask: ContainerRequest, volcano: bool) -> str | None:
        """Follows the device's name."""
        stock, shape, usable = self._stock, self.device.shape, self.device.usable_mib
        if shape.resource != ask.resource or shape.size != stock.total:
            return "is shared on older terms until its pods have ended"
        if (cause := self.device.unfitness(ask)) or not (need := self.device.need(ask)):
            return cause
        is_short = stock.free < ask.shares
        if (volcano and self._sharers >= VOLCANO_SHARERS) if shape.by_memory else is_short:
            return f"has {counted(self._sharers, 'sharer')}, which is the limit"
        if is_short or need.mib > self._free_mib:
            return f"has {self._free_mib} of {usable} usable MiB free"
        if need.cores == ALL_CORES and self._sharers:
            return f"has {counted(self._sharers, 'sharer')}, and the pod wants all of its cores"
        if self._cores + max(need.cores, 1) > ALL_CORES:
            return f"has {self._cores}% of its cores reserved"
        return None

    def order(self, cost: int, tightly: bool) -> tuple[int, int, int]:
        """The least goes first. The last figure is also the cost by which nodes are compared."""
        if cost % TROUBLED >= CREATED:
            return cost // CREATED, 0, cost
        order = score = self._sharers
        if tightly or self._stock.packs:
            order = -self._mib
            score = 100 - min(100 * self._mib // (self.device.usable_mib or 1), 100)
        return cost // CREATED, order, cost - cost % CREATED + score


occupancy = lru_cache(maxsize=1 << 15)(Occupancy)
