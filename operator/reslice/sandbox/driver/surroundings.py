"""The NVML entry points that describe the machine around a GPU."""

from typing import Any

import pynvml
from pynvml import NVML_ERROR_GPU_IS_LOST, NVML_ERROR_INVALID_ARGUMENT, NVML_ERROR_NOT_SUPPORTED

from reslice.sandbox.driver.arguments import Call, number, target
from reslice.sandbox.driver.gpus import Gpu, Refusal
from reslice.sandbox.driver.wiring import NVSWITCH, Port

_SWITCH_BUS = 0xC4
_BEFORE_HOPPER = ("kepler", "maxwell", "pascal", "volta", "turing", "ampere", "ada")
_CAPABILITIES = {"ampere": (8, 0), "ada": (8, 9), "hopper": (9, 0), "blackwell": (10, 0)}
_MODES = {
    None: pynvml.NVML_GPU_VIRTUALIZATION_MODE_NONE,
    "passthrough": pynvml.NVML_GPU_VIRTUALIZATION_MODE_PASSTHROUGH,
    "vgpu": pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU,
}


def architecture(call: Call, handle: Any, out: Any) -> None:
    name = call.gpu(handle).board.architecture
    target(out).value = getattr(pynvml, f"NVML_DEVICE_ARCH_{name.upper()}")


def brand(call: Call, handle: Any, out: Any) -> None:
    call.gpu(handle)
    target(out).value = pynvml.NVML_BRAND_NVIDIA


def compute_capability(call: Call, handle: Any, major: Any, minor: Any) -> None:
    name = call.gpu(handle).board.architecture
    target(major).value, target(minor).value = _CAPABILITIES.get(name, (7, 0))


def virtualization_mode(call: Call, handle: Any, out: Any) -> None:
    target(out).value = _MODES[call.gpu(handle).vm]


def pci_info(call: Call, handle: Any, out: Any) -> None:
    _describe_pci(target(out), call.gpu(handle).index)


def memory_affinity(call: Call, handle: Any, words: Any, out: Any, scope: Any) -> None:
    word, bit = divmod(_port(call.gpu(handle)).numa_node, 64)
    if word >= number(words):
        raise Refusal(NVML_ERROR_INVALID_ARGUMENT, "the set is too small")
    target(out)[word] = 1 << bit


def common_ancestor(call: Call, first: Any, second: Any, out: Any) -> None:
    if call.gpu(second).lost:
        raise Refusal(NVML_ERROR_GPU_IS_LOST, "the other GPU is lost")
    one, other = _port(call.gpu(first)), _port(call.gpu(second))
    if one.numa_node != other.numa_node:
        target(out).value = pynvml.NVML_TOPOLOGY_SYSTEM
    elif one.host_bridge != other.host_bridge:
        target(out).value = pynvml.NVML_TOPOLOGY_NODE
    elif one.pcie_switch != other.pcie_switch:
        target(out).value = pynvml.NVML_TOPOLOGY_HOSTBRIDGE
    else:
        target(out).value = pynvml.NVML_TOPOLOGY_SINGLE


def nvlink_state(call: Call, handle: Any, link: Any, out: Any) -> None:
    """MIG at either end takes a link down."""
    peer = _peer(call, handle, link)
    down = call.gpu(handle).mig or (peer != NVSWITCH and call.state.gpus[peer].mig)
    target(out).value = not down


def nvlink_remote_type(call: Call, handle: Any, link: Any, out: Any) -> None:
    switch, gpu = pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH, pynvml.NVML_NVLINK_DEVICE_TYPE_GPU
    target(out).value = switch if _peer(call, handle, link) == NVSWITCH else gpu


def nvlink_remote_pci_info(call: Call, handle: Any, link: Any, out: Any) -> None:
    peer = _peer(call, handle, link)
    if peer == NVSWITCH and call.gpu(handle).vm:
        raise Refusal(NVML_ERROR_NOT_SUPPORTED, "a guest does not see the switches")
    _describe_pci(target(out), peer)


def fabric_info(call: Call, handle: Any, out: Any) -> None:
    gpu, info = call.gpu(handle), target(out)
    if gpu.board.architecture in _BEFORE_HOPPER and not gpu.fabric_state:
        raise Refusal(NVML_ERROR_NOT_SUPPORTED, "only Hopper and later register with a fabric")
    info.state, info.status = gpu.fabric_state, gpu.fabric_status


def _port(gpu: Gpu) -> Port:
    if gpu.port is None:
        raise Refusal(NVML_ERROR_NOT_SUPPORTED, "this machine has no topology")
    return gpu.port


def _peer(call: Call, handle: Any, link: Any) -> int:
    peers = _port(call.gpu(handle)).nvlinks
    if number(link) >= len(peers):
        status = NVML_ERROR_INVALID_ARGUMENT if peers else NVML_ERROR_NOT_SUPPORTED
        raise Refusal(status, "no such link")
    return peers[number(link)]


def _describe_pci(info: Any, gpu: int) -> None:
    info.bus = _SWITCH_BUS if gpu == NVSWITCH else 7 + 2 * gpu
    info.busId = f"00000000:{info.bus:02X}:00.0"
