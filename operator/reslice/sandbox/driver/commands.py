"""The NVML entry points that change a GPU. After the `Call`, each takes its C arguments."""

from typing import Any

from pynvml import (
    NVML_ERROR_IN_USE,
    NVML_ERROR_INVALID_ARGUMENT,
    NVML_ERROR_RESET_REQUIRED,
    NVML_SUCCESS,
)

from reslice.sandbox.driver.arguments import Call, Kind, number, put_handle, target
from reslice.sandbox.driver.gpus import Refusal
from reslice.sandbox.driver.queries import by_id


def set_mig_mode(call: Call, handle: Any, mode: Any, activation: Any) -> int:
    """Returns the activation status, for the log. The call itself succeeds whatever that is."""
    gpu = call.gpu(handle)
    call.attempt(gpu, uuid=gpu.uuid)
    if number(mode) not in (0, 1):
        raise Refusal(NVML_ERROR_INVALID_ARGUMENT, "no such mode")
    blocked = NVML_ERROR_RESET_REQUIRED if gpu.vm else NVML_ERROR_IN_USE
    status: int = NVML_SUCCESS if gpu.set_mode(bool(number(mode))) else blocked
    target(activation).value = status
    return status


def create_gpu_instance(call: Call, handle: Any, profile_id: Any, placement: Any, out: Any) -> None:
    gpu = call.gpu(handle)
    gpu.require_mig_support()
    profile, place = by_id(gpu.board.profiles, profile_id), target(placement)
    call.attempt(gpu, f"{profile.name}@{place.start}")
    instance = gpu.create_instance(profile, place.start, place.size)
    put_handle(target(out), call.handle(Kind.GPU_INSTANCE, gpu, instance.serial))


def destroy_gpu_instance(call: Call, handle: Any) -> None:
    gpu, instance = call.gpu_instance(handle)
    call.attempt(gpu, str(instance), gpu.uuid_of(instance))
    gpu.destroy_instance(instance)


def create_compute_instance(call: Call, handle: Any, profile_id: Any, out: Any) -> None:
    gpu, instance = call.gpu_instance(handle)
    call.attempt(gpu, str(instance))
    profile = by_id(gpu.board.compute_profiles(instance.profile), profile_id)
    device = gpu.create_device(instance, profile)
    call.uuid = device.uuid
    put_handle(target(out), call.handle(Kind.COMPUTE_INSTANCE, gpu, device.serial))


def destroy_compute_instance(call: Call, handle: Any) -> None:
    gpu, device = call.compute_instance(handle)
    call.attempt(gpu, str(device.parent), device.uuid)
    gpu.destroy_device(device)
