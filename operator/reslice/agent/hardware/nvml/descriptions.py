"""Asks NVML for the attributes that DRA publishes of a GPU. Every call here blocks."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pynvml

from reslice.agent.hardware.devices import Reading
from reslice.agent.hardware.nvml.calls import ABSENT, nvml
from reslice.agent.hardware.nvml.card import Card
from reslice.model.dra.descriptions import Board, Description, Engines

PCI_DEVICES = Path("sys/bus/pci/devices")

_NO_SUCH_QUERY = (*ABSENT, pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH)
_SPELLINGS = {
    "ADA": "Ada Lovelace",
    "ATS": "ATS",
    "GEFORCE": "GeForce",
    "GEFORCE_RTX": "GeForceRTX",
    "HMM": "HMM",
    "NVIDIA_RTX": "NvidiaRTX",
    "NVIDIA_VAPPS": "NvidiaVApps",
    "NVIDIA_VCS": "NvidiaVCS",
    "NVIDIA_VGAMING": "NvidiaCloudGaming",
    "NVIDIA_VPC": "NvidiaVPC",
    "NVIDIA_VWS": "NvidiaVWS",
    "NVS": "NVS",
    "QUADRO_RTX": "QuadroRTX",
    "TITAN_RTX": "TitanRTX",
}
"""Where NVIDIA's driver does not just capitalise the name of NVML's constant."""


class DescriptionWatch:
    """Runs in the GPU's worker. It asks again only when the GPU or its profiles have changed."""

    def __init__(self, index: int, kernel_root: Path) -> None:
        self._index, self._kernel_root = index, kernel_root
        self._known: tuple[object, Description] | None = None
        self._has_failed = False

    def complete(self, reading: Reading, card: Card) -> Reading:
        about = reading.gpu and (reading.gpu.uuid, reading.gpu.grid), card.mig_mode
        if self._known is None or self._known[0] != about or self._has_failed:
            self._has_failed = False
            self._known = about, self._describe(card)
        return replace(reading, description=self._known[1])

    def _ask(self, query: Callable[..., Any], *arguments: Any) -> Any:
        """None of it is essential. After a passing error, the next reading asks again."""
        try:
            return query(*arguments)
        except pynvml.NVMLError as error:
            self._has_failed |= error.value not in _NO_SUCH_QUERY
            return None

    def _describe(self, card: Card) -> Description:
        gpu = nvml.nvmlDeviceGetHandleByIndex(self._index)
        capability = self._ask(nvml.nvmlDeviceGetCudaComputeCapability, gpu)
        cuda = self._ask(nvml.nvmlSystemGetCudaDriverVersion)
        board = Board(
            brand=_word("BRAND", self._ask(nvml.nvmlDeviceGetBrand, gpu)),
            architecture=_word("DEVICE_ARCH", self._ask(nvml.nvmlDeviceGetArchitecture, gpu)),
            addressing_mode=_word(
                "DEVICE_ADDRESSING_MODE", self._ask(nvml.nvmlDeviceGetAddressingMode, gpu)
            ),
            cuda_compute_capability=".".join(map(str, capability or ())),
            driver_version=self._ask(nvml.nvmlSystemGetDriverVersion) or "",
            cuda_driver_version=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else "",
            profiles=tuple(_engines(*it[::2]) for it in card.profiles()) if card.mig_mode else (),
        )
        if not (pci := self._ask(nvml.nvmlDeviceGetPciInfo_v3, gpu)):
            return Description(board)
        bus_id = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        # The kernel links it to /sys/devices/pci0000:00/..., whose first folder is the root.
        path = (self._kernel_root / PCI_DEVICES / bus_id).resolve()
        root = next((part for part in path.parts if part.startswith("pci") and ":" in part), "")
        return Description(board, bus_id, root)


def _word(kind: str, value: int | None) -> str:
    prefix = f"NVML_{kind}_"
    constants = {v: k for k, v in vars(pynvml).items() if k.startswith(prefix) and "COUNT" not in k}
    name = constants.get(value, "").removeprefix(prefix)
    return _SPELLINGS.get(name, name.capitalize())


def _engines(profile: str, info: Any) -> Engines:
    return Engines(
        profile,
        info.multiprocessorCount,
        info.copyEngineCount,
        info.decoderCount,
        info.encoderCount,
        info.jpegCount,
        info.ofaCount,
    )
