"""The checks that run a CUDA program. Each fills in `facts`, and raises unless it passes."""

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pynvml

from reslice.agent.hardware.devices import Device, ProcessMemory
from reslice.agent.hardware.nvml.calls import ABSENT, if_answered, nvml, unless
from reslice.agent.hardware.nvml.card import Card, running
from reslice.cli.selftest.programs import MPS_CONTROL, FailedError, Launcher, SkippedError
from reslice.model.layouts import WHOLE

Facts = dict[str, Any]

TAKEN_MIB = 2048
MPS_LIMIT_MIB = 1536
NOTICE_SECONDS = 10
SAMPLE_SECONDS = 2.0
_GPM_METRICS = ("GRAPHICS_UTIL", "SM_UTIL", "SM_OCCUPANCY", "ANY_TENSOR_UTIL", "DRAM_BW_UTIL")


class Workloads:
    def __init__(self, gpu: int, libraries: Path | None) -> None:
        self._gpu, self._libraries = gpu, libraries

    def process(self, facts: Facts) -> None:
        """What the in-use check and metering see of a process that comes and goes."""
        with self._idle_device() as (device, launcher):
            ours = partial(_new_processes, device)
            with launcher.program(TAKEN_MIB) as program:
                facts["appearsAfterSeconds"] = _await(ours, "NVML does not list the process")
                listed = max(ours(), key=lambda p: (p.pid == program.pid, p.mib or 0))
                facts |= {"hasItsOwnPid": listed.pid == program.pid, "listedMib": listed.mib}
            facts["goesAfterSeconds"] = _await(
                partial(_is_as_before, device), "NVML still lists it"
            )
        if listed.mib is not None and listed.mib < TAKEN_MIB:
            raise FailedError(f"it took {TAKEN_MIB} MiB, but NVML lists {listed.mib}")

    def utilisation(self, facts: Facts) -> None:
        """NVML's and GPM's figures for a whole GPU, idle and under a matrix product."""
        with self._idle_device() as (device, launcher):
            if device.place.instance != WHOLE:
                raise SkippedError("MIG is on")
            facts["idle"] = idle = self._sample()
            with launcher.program(256) as program:
                program.multiply()
                facts["busy"] = busy = self._sample()
        if len(idle) == 1:
            facts["gpm"] = "not supported"
        told = [name for name in ("gpu", "SM_UTIL") if None not in (idle.get(name), busy.get(name))]
        if not told:
            raise SkippedError("NVML has no figure")
        if flat := [name for name in told if busy[name] <= idle[name]]:
            raise FailedError(f"the figure {flat[0]} does not rise under load")

    def mps(self, facts: Facts) -> None:
        """Whether an MPS daemon holds its clients to a memory limit."""
        if not shutil.which(MPS_CONTROL):
            raise SkippedError(f"{MPS_CONTROL} is not installed")
        with self._idle_device() as (device, launcher):
            if device.compute_mode not in (None, pynvml.NVML_COMPUTEMODE_DEFAULT):
                raise SkippedError("the compute mode is not the default one")
            with launcher.mps_daemon() as control:
                control(f"set_default_device_pinned_mem_limit 0 {MPS_LIMIT_MIB}M")
                with launcher.program(256):
                    # A program that cannot reach the daemon runs without it, and without a word.
                    if not control("get_server_list"):
                        raise FailedError("the program has not become a client of the daemon")
                try:
                    with launcher.program(TAKEN_MIB):
                        pass
                except FailedError as error:
                    if "OUT_OF_MEMORY" not in str(error):
                        raise
                    facts |= {"limitMib": MPS_LIMIT_MIB, "refusal": str(error)}
                    return
        raise FailedError(f"a client with a limit of {MPS_LIMIT_MIB} MiB got {TAKEN_MIB}")

    @contextmanager
    def _idle_device(self) -> Iterator[tuple[Device, Launcher]]:
        """The GPU, or an idle slice of it. Our memory could be what another program lacks."""
        handle = nvml.nvmlDeviceGetHandleByIndex(self._gpu)
        for device in Card(self._gpu).read().devices:
            # A display server on a whole GPU is no obstacle.
            is_idle = device.processes == 0
            if device.place.instance == WHOLE and device.processes:
                memory = if_answered(nvml.nvmlDeviceGetMemoryInfo, handle)
                has_room = memory is not None and memory.free >> 20 >= 2 * TAKEN_MIB
                is_idle = has_room and not _has_compute_process(handle)
            if device.address and is_idle:
                try:
                    with tempfile.TemporaryDirectory(prefix="reslice-") as pipes:
                        yield device, Launcher(device.address.uuid, Path(pipes), self._libraries)
                finally:
                    # The next check would take our own last process for another's.
                    with suppress(FailedError):
                        _await(partial(_is_as_before, device), "")
                return
        raise SkippedError(f"GPU {self._gpu} has no device that is known to be idle")

    def _sample(self) -> Facts:
        """Percentages: "gpu" as the agent reads it, and GPM's under their own names."""
        handle = nvml.nvmlDeviceGetHandleByIndex(self._gpu)
        support = unless(ABSENT, nvml.nvmlGpmQueryDeviceSupport, handle)
        if support and support.isSupportedDevice:
            figures = _gpm_figures(handle)
        else:
            figures = {}
            time.sleep(SAMPLE_SECONDS)
        return {"gpu": Card(self._gpu).read().utilisation, **figures}


def _new_processes(before: Device) -> list[ProcessMemory]:
    old = {process.pid for process in before.memory}
    now = (d for d in Card(before.place.gpu).read().devices if d.place == before.place)
    return [process for device in now for process in device.memory if process.pid not in old]


def _is_as_before(before: Device) -> bool:
    return not _new_processes(before)


def _has_compute_process(gpu: Any) -> bool:
    return any(unless(ABSENT, running, kind, gpu) for kind in ("Compute", "MPSCompute"))


def _gpm_figures(gpu: Any) -> Facts:
    query = pynvml.c_nvmlGpmMetricsGet_t()
    query.version, query.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(_GPM_METRICS)
    metrics = dict(zip(_GPM_METRICS, query.metrics, strict=False))
    for name, metric in metrics.items():
        metric.metricId = getattr(pynvml, f"NVML_GPM_METRIC_{name}")
    with ExitStack() as samples:
        for field, pause in (("sample1", 0), ("sample2", SAMPLE_SECONDS)):
            time.sleep(pause)
            sample = nvml.nvmlGpmSampleAlloc()
            samples.callback(nvml.nvmlGpmSampleFree, sample)
            setattr(query, field, nvml.nvmlGpmSampleGet(gpu, sample))
        nvml.nvmlGpmMetricsGet(query)
    # NaN fails the comparison too.
    sound = {name: m.value for name, m in metrics.items() if not m.nvmlReturn and m.value >= 0}
    return {name: round(sound[name], 1) if name in sound else None for name in metrics}


def _await(condition: Callable[[], object], complaint: str) -> float:
    began = time.monotonic()
    while not condition():
        if time.monotonic() > began + NOTICE_SECONDS:
            raise FailedError(f"{complaint} after {NOTICE_SECONDS} s")
        time.sleep(0.02)
    return round(time.monotonic() - began, 3)
