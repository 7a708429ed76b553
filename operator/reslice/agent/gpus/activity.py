"""What runs on a GPU or a MIG device, and how hard. Every call here blocks."""

import time
from typing import Any

import pynvml

from reslice.agent.gpus.answers import ABSENT, if_answered, unless
from reslice.agent.gpus.calls import nvml
from reslice.agent.gpus.devices import ProcessMemory

_SAMPLE_SECONDS = 5
"""How old a sample of a process's utilisation may be. NVML takes at least one a second."""


def processes_on(handles: list[Any]) -> tuple[ProcessMemory, ...] | None:
    """None if NVML would not tell."""
    found = []
    try:
        for handle in handles:
            found += running("Compute", handle)
            for kind in ("Graphics", "MPSCompute"):
                found += unless(ABSENT, running, kind, handle) or []
    except pynvml.NVMLError:
        return None
    # A process that both computes and draws is in two lists, each with all of its memory.
    figures = sorted((p.usedGpuMemory, p.pid) for p in found if p.usedGpuMemory is not None)
    mib = {pid: size >> 20 for size, pid in figures}
    return tuple(ProcessMemory(pid, mib.get(pid)) for pid in sorted({p.pid for p in found}))


def running(kind: str, handle: Any) -> Any:
    """Version 2 gives the same figures, and is all that 535.98 and drivers before 510 have.

    Where a driver lacks version 3, pynvml's unversioned functions raise no NVMLError.
    """
    query = f"nvmlDeviceGet{kind}RunningProcesses"
    missing = (pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,)
    found = unless(missing, getattr(nvml, f"{query}_v3"), handle)
    return getattr(nvml, f"{query}_v2")(handle) if found is None else found


def utilisation_of(gpu: Any) -> int | None:
    rates = if_answered(nvml.nvmlDeviceGetUtilizationRates, gpu)
    return int(rates.gpu) if rates and rates.gpu <= 100 else None


def with_utilisation(gpu: Any, processes: tuple[ProcessMemory, ...]) -> tuple[ProcessMemory, ...]:
    """NVML has no sample of a process that has been idle."""
    since = max(0, int((time.time() - _SAMPLE_SECONDS) * 1e6))
    query, all_idle = nvml.nvmlDeviceGetProcessUtilization, (pynvml.NVML_ERROR_NOT_FOUND,)
    try:
        samples = unless(all_idle, query, gpu, since) or []
    except pynvml.NVMLError:
        return processes
    newest = {s.pid: s.smUtil for s in sorted(samples, key=lambda sample: sample.timeStamp)}
    percents = {pid: percent if percent <= 100 else None for pid, percent in newest.items()}
    return tuple(p._replace(utilisation=percents.get(p.pid, 0)) for p in processes)
