"""The stand-in for libnvidia-ml.so.1: its symbols, and what happens around every call."""

import itertools
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import pynvml
from pynvml import NVML_ERROR_DRIVER_NOT_LOADED, NVML_ERROR_UNINITIALIZED, NVML_SUCCESS

from reslice.sandbox.driver import commands, queries, surroundings
from reslice.sandbox.driver.arguments import Call, gpu_index, number
from reslice.sandbox.driver.events import EventSets
from reslice.sandbox.driver.gpus import Refusal
from reslice.sandbox.driver.store import Change, Store

_Entry = Callable[..., int | None]

_QUERIES: dict[str, _Entry] = {
    "nvmlSystemGetDriverVersion": queries.driver_version,
    "nvmlSystemGetCudaDriverVersion": queries.cuda_version,
    "nvmlDeviceGetCount": queries.gpu_count,
    "nvmlDeviceGetHandleByIndex": queries.gpu_by_index,
    "nvmlDeviceGetName": queries.name,
    "nvmlDeviceGetUUID": queries.uuid,
    "nvmlDeviceGetMinorNumber": queries.minor_number,
    "nvmlDeviceGetMemoryInfo": queries.memory_info,
    "nvmlDeviceGetComputeMode": queries.compute_mode,
    "nvmlDeviceGetFieldValues": queries.field_values,
    "nvmlDeviceGetMigMode": queries.mig_mode,
    "nvmlDeviceGetGpuInstanceProfileInfo": queries.gpu_profile_info,
    "nvmlDeviceGetGpuInstancePossiblePlacements": queries.placements,
    "nvmlDeviceGetGpuInstances": queries.gpu_instances,
    "nvmlGpuInstanceGetInfo": queries.gpu_instance_info,
    "nvmlGpuInstanceGetComputeInstanceProfileInfo": queries.compute_profile_info,
    "nvmlGpuInstanceGetComputeInstances": queries.compute_instances,
    "nvmlComputeInstanceGetInfo": queries.compute_instance_info,
    "nvmlDeviceGetMaxMigDeviceCount": queries.max_mig_devices,
    "nvmlDeviceGetMigDeviceHandleByIndex": queries.mig_device_by_index,
    "nvmlDeviceGetGpuInstanceId": queries.gpu_instance_id,
    "nvmlDeviceGetComputeInstanceId": queries.compute_instance_id,
    "nvmlDeviceGetComputeRunningProcesses": partial(queries.processes, "compute"),
    "nvmlDeviceGetGraphicsRunningProcesses": partial(queries.processes, "graphics"),
    "nvmlDeviceGetMPSComputeRunningProcesses": partial(queries.processes, "mps"),
    "nvmlDeviceGetUtilizationRates": queries.utilisation,
    "nvmlDeviceGetProcessUtilization": queries.process_utilisation,
    "nvmlDeviceGetArchitecture": surroundings.architecture,
    "nvmlDeviceGetBrand": surroundings.brand,
    "nvmlDeviceGetCudaComputeCapability": surroundings.compute_capability,
    "nvmlDeviceGetVirtualizationMode": surroundings.virtualization_mode,
    "nvmlDeviceGetPciInfo": surroundings.pci_info,
    "nvmlDeviceGetMemoryAffinity": surroundings.memory_affinity,
    "nvmlDeviceGetTopologyCommonAncestor": surroundings.common_ancestor,
    "nvmlDeviceGetGpuFabricInfo": surroundings.fabric_info,
    "nvmlDeviceGetNvLinkState": surroundings.nvlink_state,
    "nvmlDeviceGetNvLinkRemoteDeviceType": surroundings.nvlink_remote_type,
    "nvmlDeviceGetNvLinkRemotePciInfo": surroundings.nvlink_remote_pci_info,
}
COMMANDS: dict[str, _Entry] = {
    "nvmlDeviceSetMigMode": commands.set_mig_mode,
    "nvmlDeviceCreateGpuInstanceWithPlacement": commands.create_gpu_instance,
    "nvmlGpuInstanceDestroy": commands.destroy_gpu_instance,
    "nvmlGpuInstanceCreateComputeInstance": commands.create_compute_instance,
    "nvmlComputeInstanceDestroy": commands.destroy_compute_instance,
}
_EVENT_CALLS: dict[str, _Entry] = {
    "nvmlEventSetCreate": EventSets.create,
    "nvmlDeviceRegisterEvents": EventSets.register,
    "nvmlEventSetWait": EventSets.wait,
    "nvmlEventSetFree": EventSets.free,
}
CALLS = frozenset({"nvmlInit", "nvmlShutdown", *_QUERIES, *COMMANDS, *_EVENT_CALLS})
CALLS_WITHOUT_GPU = {
    "nvmlInit",
    "nvmlShutdown",
    "nvmlSystemGetDriverVersion",
    "nvmlSystemGetCudaDriverVersion",
    "nvmlDeviceGetCount",
    "nvmlEventSetCreate",
    "nvmlEventSetWait",
    "nvmlEventSetFree",
}

_SYMBOL_SUFFIXES = {
    "nvmlInit": "WithFlags",
    "nvmlEventSetWait": "_v2",
    "nvmlDeviceGetCount": "_v2",
    "nvmlDeviceGetHandleByIndex": "_v2",
    "nvmlDeviceGetGpuInstancePossiblePlacements": "_v2",
    "nvmlComputeInstanceGetInfo": "_v2",
    "nvmlDeviceGetPciInfo": "_v3",
    "nvmlDeviceGetNvLinkRemotePciInfo": "_v2",
    "nvmlDeviceGetComputeRunningProcesses": "_v3",
    "nvmlDeviceGetGraphicsRunningProcesses": "_v3",
    "nvmlDeviceGetMPSComputeRunningProcesses": "_v3",
}
_VERSIONED_QUERIES = (
    "nvmlDeviceGetGpuFabricInfo",
    "nvmlDeviceGetGpuInstanceProfileInfo",
    "nvmlGpuInstanceGetComputeInstanceProfileInfo",
)
# pynvml knows the other texts itself.
_ERROR_TEXTS = {
    pynvml.NVML_ERROR_IN_USE: b"In use by another client",
    pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES: b"Insufficient Resources",
}
_HOLD_POLL_SECONDS = 0.002

_sessions = itertools.count(1)


class Library:
    """What pynvml finds in `nvmlLib`: each C symbol is an attribute that returns a status."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._init_lock = threading.Lock()
        self._init_count = 0
        self._session = 0
        self.event_sets = EventSets(store)

        symbols = {name + _SYMBOL_SUFFIXES.get(name, ""): name for name in CALLS}
        symbols |= {name + "_v2": name for name in CALLS if name.endswith("RunningProcesses")}
        if not store.read().old_driver:
            symbols |= {name + "V": name for name in _VERSIONED_QUERIES}
        for symbol, name in symbols.items():
            setattr(self, symbol, partial(self.call, name))
        # Not a method, since pynvml sets `restype` on it.
        self.nvmlErrorString = lambda status: _ERROR_TEXTS.get(status, b"Unknown Error")

    @property
    def is_open(self) -> bool:
        return self._init_count > 0

    def call(self, name: str, *arguments: Any) -> int:
        """Every symbol leads here, with its name in pynvml."""
        gpu = gpu_concerned(name, arguments)
        troubled = self._wait(name, gpu)
        if name in COMMANDS:
            return self._command(name, gpu, arguments)
        if self._store.read().is_lost(gpu):
            return int(pynvml.NVML_ERROR_GPU_IS_LOST)
        if troubled:
            with self._store.edit() as state:
                fault = state.take_fault(name, gpu)
            if fault:
                return fault.status
        try:
            if name == "nvmlInit":
                self._init()
            elif name == "nvmlShutdown":
                self._shutdown()
            else:
                self._require_init()
                entry = _QUERIES.get(name) or partial(_EVENT_CALLS[name], self.event_sets)
                entry(Call(self._store.read(), self._session), *arguments)
        except Refusal as refusal:
            return refusal.status
        return int(NVML_SUCCESS)

    def _wait(self, name: str, gpu: int | None) -> bool:
        """Sit out holds and delays, with no lock taken. True if a fault may await this call."""
        for trouble in self._store.read().troubles_of(name, gpu):
            if trouble.hold:
                with self._store.present(f"hold-{trouble.hold}"):
                    while trouble in self._store.read().troubles:
                        time.sleep(_HOLD_POLL_SECONDS)
            elif trouble.seconds:
                time.sleep(trouble.seconds)
        return any(trouble.status for trouble in self._store.read().troubles_of(name, gpu))

    def _command(self, name: str, gpu: int | None, arguments: tuple[Any, ...]) -> int:
        with self._store.edit() as state:
            call = Call(state, self._session, name, state.take_fault(name, gpu))
            try:
                self._require_init()
                status, outcome = 0, COMMANDS[name](call, *arguments) or 0
            except Refusal as refusal:
                status = outcome = (call.fault or refusal).status
            change = Change(name, gpu, call.instance, call.uuid, outcome, time.time())
            self._store.log(state, change)
        return call.fault.status if call.fault else status

    def _init(self) -> None:
        if not self._store.read().driver_loaded:
            raise Refusal(NVML_ERROR_DRIVER_NOT_LOADED, "the kernel module is not loaded")
        with self._init_lock:
            if not self._init_count:
                self._session = next(_sessions)
            self._init_count += 1

    def _shutdown(self) -> None:
        with self._init_lock:
            self._require_init()
            self._init_count -= 1
            if not self._init_count:
                self.event_sets.free_all()

    def _require_init(self) -> None:
        if not self.is_open:
            raise Refusal(NVML_ERROR_UNINITIALIZED, "nvmlInit comes first")


def gpu_concerned(name: str, arguments: tuple[Any, ...]) -> int | None:
    if name in CALLS_WITHOUT_GPU:
        return None
    return number(arguments[0]) if name == "nvmlDeviceGetHandleByIndex" else gpu_index(arguments[0])
