"""The NVML entry points that only read. After the `Call`, each takes its C arguments."""

import time
from collections.abc import Sequence
from typing import Any, TypeVar

import pynvml
from pynvml import (
    NVML_ERROR_INSUFFICIENT_SIZE,
    NVML_ERROR_INVALID_ARGUMENT,
    NVML_ERROR_NOT_FOUND,
    NVML_ERROR_NOT_SUPPORTED,
)

from reslice.sandbox.driver.arguments import (
    Call,
    Kind,
    number,
    put_handle,
    put_rows,
    put_text,
    target,
)
from reslice.sandbox.driver.boards import ComputeProfile, GpuProfile
from reslice.sandbox.driver.gpus import NO_ID, ComputeInstance, Gpu, ProcessKind, Refusal

_Profile = TypeVar("_Profile", GpuProfile, ComputeProfile)

_MIB = 2**20
_NO_FIGURE = pynvml.NVML_VALUE_NOT_AVAILABLE_ulonglong.value
_OLD_DRIVER_ENUMS = pynvml.NVML_GPU_INSTANCE_PROFILE_1_SLICE_REV2 + 1


def by_id(profiles: Sequence[_Profile], profile_id: Any) -> _Profile:
    wanted = number(profile_id)
    for profile in profiles:
        if profile.id == wanted:
            return profile
    raise Refusal(NVML_ERROR_INVALID_ARGUMENT, "no profile has this id")


def driver_version(call: Call, buffer: Any, size: Any) -> None:
    usual = "535.183.01" if call.state.old_driver else "610.43.02"
    put_text(buffer, size, call.state.version or usual)


def cuda_version(call: Call, out: Any) -> None:
    target(out).value = 12020 if call.state.old_driver else 13030


def gpu_count(call: Call, count: Any) -> None:
    target(count).value = len(call.state.gpus)


def gpu_by_index(call: Call, index: Any, out: Any) -> None:
    if number(index) >= len(call.state.gpus):
        raise Refusal(NVML_ERROR_INVALID_ARGUMENT, "no GPU has this index")
    put_handle(target(out), call.handle(Kind.GPU, call.state.gpus[number(index)]))


def name(call: Call, handle: Any, buffer: Any, size: Any) -> None:
    gpu, device = call.device(handle)
    put_text(buffer, size, gpu.board.name + (f" MIG {device.profile.name}" if device else ""))


def uuid(call: Call, handle: Any, buffer: Any, size: Any) -> None:
    gpu, device = call.device(handle)
    put_text(buffer, size, (device or gpu).uuid)


def minor_number(call: Call, handle: Any, out: Any) -> None:
    target(out).value = call.gpu(handle).minor


def memory_info(call: Call, handle: Any, out: Any) -> None:
    gpu, device = call.device(handle)
    info = target(out)
    info.total = (device.parent.profile if device else gpu.board).memory_mib * _MIB
    used = {
        (process.pid, process.uuid): process.memory_mib or 0
        for process in gpu.processes
        if device is None or process.uuid == device.uuid
    }
    info.used = min(info.total, sum(used.values()) * _MIB)
    info.free = info.total - info.used


def compute_mode(call: Call, handle: Any, out: Any) -> None:
    target(out).value = call.device(handle)[0].compute_mode


def field_values(call: Call, handle: Any, count: Any, array: Any) -> None:
    """Knows only the recovery action."""
    gpu = call.gpu(handle)
    for field in target(array)[: number(count)]:
        known = field.fieldId == pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
        if known and not call.state.old_driver:
            field.valueType = pynvml.NVML_VALUE_TYPE_UNSIGNED_INT
            field.value.uiVal = gpu.recovery_action
        else:
            field.nvmlReturn = NVML_ERROR_NOT_SUPPORTED


def mig_mode(call: Call, handle: Any, current: Any, pending: Any) -> None:
    gpu = call.gpu(handle)
    gpu.require_mig_support()
    target(current).value, target(pending).value = gpu.mig, gpu.pending_mig


def gpu_profile_info(call: Call, handle: Any, enum: Any, out: Any) -> None:
    wanted = number(enum)
    profile = next((p for p in _profiles(call, handle) if p.enum == wanted), None)
    if profile is None:
        old = call.state.old_driver
        raise _absent(wanted, _OLD_DRIVER_ENUMS if old else pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT)
    _describe(target(out), profile)
    target(out).memorySizeMB = profile.memory_mib


def placements(call: Call, handle: Any, profile_id: Any, array: Any, count: Any) -> None:
    profile = by_id(_profiles(call, handle), profile_id)
    if array is None:
        target(count).value = len(profile.starts)
    else:
        put_rows(array, count, [(start, profile.size) for start in profile.starts])


def gpu_instances(call: Call, handle: Any, profile_id: Any, array: Any, count: Any) -> None:
    gpu = call.gpu(handle)
    gpu.require_mig_on()
    profile = by_id(gpu.board.profiles, profile_id)
    found = [instance for instance in gpu.instances if instance.profile.id == profile.id]
    put_rows(array, count, [call.handle(Kind.GPU_INSTANCE, gpu, i.serial) for i in found])


def gpu_instance_info(call: Call, handle: Any, out: Any) -> None:
    gpu, instance = call.gpu_instance(handle)
    info = target(out)
    put_handle(info.device, call.handle(Kind.GPU, gpu))
    info.id, info.profileId = instance.id, instance.profile.id
    info.placement = (instance.start, instance.profile.size)


def compute_profile_info(call: Call, handle: Any, enum: Any, engines: Any, out: Any) -> None:
    gpu, instance = call.gpu_instance(handle)
    if number(engines) != pynvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED:
        raise Refusal(NVML_ERROR_INVALID_ARGUMENT, "no such engine profile")
    wanted = number(enum)
    profiles = gpu.board.compute_profiles(instance.profile)
    profile = next((p for p in profiles if p.id == wanted), None)
    if profile is None:
        raise _absent(wanted, pynvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT)
    _describe(target(out), profile)


def compute_instances(call: Call, handle: Any, profile_id: Any, array: Any, count: Any) -> None:
    gpu, instance = call.gpu_instance(handle)
    profile = by_id(gpu.board.compute_profiles(instance.profile), profile_id)
    found = [device for device in gpu.devices_of(instance) if device.profile.id == profile.id]
    put_rows(array, count, [call.handle(Kind.COMPUTE_INSTANCE, gpu, d.serial) for d in found])


def compute_instance_info(call: Call, handle: Any, out: Any) -> None:
    gpu, device = call.compute_instance(handle)
    info = target(out)
    put_handle(info.device, call.handle(Kind.GPU, gpu))  # The parent, not the MIG device.
    put_handle(info.gpuInstance, call.handle(Kind.GPU_INSTANCE, gpu, device.parent.serial))
    info.id, info.profileId = device.id, device.profile.id
    info.placement = (device.start, device.profile.slices)


def max_mig_devices(call: Call, handle: Any, count: Any) -> None:
    target(count).value = _max_devices(call.gpu(handle))


def mig_device_by_index(call: Call, handle: Any, index: Any, out: Any) -> None:
    gpu = call.gpu(handle)
    gpu.require_mig_on()
    if number(index) >= _max_devices(gpu):
        raise Refusal(NVML_ERROR_INVALID_ARGUMENT, "the index is out of range")
    if number(index) >= len(gpu.devices):
        raise Refusal(NVML_ERROR_NOT_FOUND, "no MIG device has this index")
    put_handle(target(out), call.handle(Kind.MIG_DEVICE, gpu, gpu.devices[number(index)].serial))


def gpu_instance_id(call: Call, handle: Any, out: Any) -> None:
    target(out).value = _mig_device(call, handle).parent.id


def compute_instance_id(call: Call, handle: Any, out: Any) -> None:
    target(out).value = _mig_device(call, handle).id


def processes(kind: ProcessKind, call: Call, handle: Any, count: Any, array: Any) -> None:
    """A GPU's handle lists the processes of all its MIG devices."""
    gpu, device = call.device(handle)
    ids = {d.uuid: (d.parent.id, d.id) for d in gpu.devices}
    rows = [
        (process.pid, _bytes(process.memory_mib), *ids.get(process.uuid, (NO_ID, NO_ID)))
        for process in gpu.processes
        if process.kind == kind and (device is None or process.uuid == device.uuid)
    ]
    room, target(count).value = target(count).value, len(rows)
    if room < len(rows):
        raise Refusal(NVML_ERROR_INSUFFICIENT_SIZE, "ask again with this count")
    if rows:
        put_rows(array, count, rows)


def utilisation(call: Call, handle: Any, out: Any) -> None:
    target(out).gpu = _without_mig(call, handle).utilisation


def process_utilisation(call: Call, handle: Any, array: Any, count: Any, since: Any) -> None:
    """Idle processes have no sample."""
    now = int(time.time() * 1e6)
    busy = {p.pid: p.utilisation for p in _without_mig(call, handle).processes if p.utilisation}
    if not busy or number(since) > now:
        raise Refusal(NVML_ERROR_NOT_FOUND, "there are no samples")
    if array is None:
        target(count).value = len(busy)
        raise Refusal(NVML_ERROR_INSUFFICIENT_SIZE, "ask again with this count")
    put_rows(array, count, [(pid, now, percent) for pid, percent in busy.items()])


def _bytes(mib: int | None) -> int:
    return _NO_FIGURE if mib is None else mib * _MIB


def _without_mig(call: Call, handle: Any) -> Gpu:
    gpu, _ = call.device(handle)
    if gpu.mig:
        raise Refusal(NVML_ERROR_NOT_SUPPORTED, "utilisation is not measured under MIG")
    return gpu


def _profiles(call: Call, handle: Any) -> Sequence[GpuProfile]:
    gpu = call.gpu(handle)
    gpu.require_mig_support()
    if call.state.old_driver:
        gpu.require_mig_on()
    return gpu.board.profiles


def _absent(enum: int, known_enums: int) -> Refusal:
    if 0 <= enum < known_enums:
        return Refusal(NVML_ERROR_NOT_SUPPORTED, "this GPU lacks the profile")
    return Refusal(NVML_ERROR_INVALID_ARGUMENT, "this driver does not know the enum")


def _describe(info: Any, profile: GpuProfile | ComputeProfile) -> None:
    info.id, info.sliceCount = profile.id, profile.slices
    info.instanceCount, info.multiprocessorCount = profile.limit, profile.multiprocessors
    if hasattr(info, "version"):  # Version 1 has neither field.
        info.name = f"MIG {profile.name}"


def _max_devices(gpu: Gpu) -> int:
    return max(profile.slices for profile in gpu.board.profiles) if gpu.mig else 0


def _mig_device(call: Call, handle: Any) -> ComputeInstance:
    _, device = call.device(handle)
    if device is None:
        raise Refusal(NVML_ERROR_NOT_SUPPORTED, "a whole GPU has no instance ids")
    return device
