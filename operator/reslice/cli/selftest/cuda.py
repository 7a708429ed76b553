"""A CUDA program that needs only the driver: `python -m reslice.cli.selftest.cuda MIB [FOLDER]`.

It takes MIB of memory and prints "ready", or else the cause. At a line on its input it starts to
multiply matrices, and prints "ready" again. It ends with its input. FOLDER holds libcuda.
"""

import contextlib
import ctypes
import select
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

READY = "ready"
NO_LIBRARY = "libcuda.so.1 cannot be loaded"
_SIDE = 1024
PTX = b"""
.version 6.0
.target sm_52
.address_size 64
// c = a * a, for a square matrix of side n. Each block makes a row, and each thread a cell.
.visible .entry square(.param .u64 a, .param .u64 c, .param .u32 n)
{
    .reg .u64 %base, %left, %right, %cell, %row_bytes;
    .reg .u32 %n, %row, %column, %k;
    .reg .f32 %x, %y, %sum;
    .reg .pred %more;
    ld.param.u64 %base, [a];
    ld.param.u64 %cell, [c];
    ld.param.u32 %n, [n];
    mov.u32 %row, %ctaid.x;
    mov.u32 %column, %tid.x;
    mul.lo.u32 %row, %row, %n;
    mul.wide.u32 %row_bytes, %n, 4;
    mad.wide.u32 %left, %row, 4, %base;
    mad.wide.u32 %right, %column, 4, %base;
    mov.f32 %sum, 0f00000000;
    mov.u32 %k, 0;
NEXT:
    ld.f32 %x, [%left];
    ld.f32 %y, [%right];
    fma.rn.f32 %sum, %x, %y, %sum;
    add.u64 %left, %left, 4;
    add.u64 %right, %right, %row_bytes;
    add.u32 %k, %k, 1;
    setp.lt.u32 %more, %k, %n;
    @%more bra NEXT;
    add.u32 %row, %row, %column;
    mad.wide.u32 %cell, %row, 4, %cell;
    st.f32 [%cell], %sum;
    ret;
}
"""


class _Cuda:
    def __init__(self, folder: Path) -> None:
        # libcuda asks the loader for these by name, and the loader does not search the folder.
        for helper in ("libnvidia-gpucomp.so.*", "libnvidia-ptxjitcompiler.so.1"):
            for file in folder.glob(helper) if folder.parts else ():
                with contextlib.suppress(OSError):
                    ctypes.CDLL(str(file))
        try:
            self._library = ctypes.CDLL(str(folder / "libcuda.so.1"))
        except OSError:
            raise RuntimeError(NO_LIBRARY) from None

    def __call__(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            name = c_char_p()
            self._library.cuGetErrorName(status, byref(name))
            raise RuntimeError(f"{function}: {name.value.decode() if name.value else status}")


def _run(mib: int, folder: Path) -> None:
    cuda, device, context, memory = _Cuda(folder), c_int(), c_void_p(), c_uint64()
    cuda("cuInit", 0)
    cuda("cuDeviceGet", byref(device), 0)
    cuda("cuDevicePrimaryCtxRetain", byref(context), device)
    cuda("cuCtxSetCurrent", context)
    cuda("cuMemAlloc_v2", byref(memory), c_size_t(mib << 20))
    cuda("cuMemsetD8_v2", memory, 0, c_size_t(mib << 20))
    cuda("cuCtxSynchronize")
    print(READY, flush=True)
    if not sys.stdin.readline():
        return
    module, kernel = c_void_p(), c_void_p()
    cuda("cuModuleLoadData", byref(module), PTX)
    cuda("cuModuleGetFunction", byref(kernel), module, b"square")
    values = memory, c_uint64(memory.value + 4 * _SIDE**2), c_uint(_SIDE)
    pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))

    def multiply() -> None:
        cuda("cuLaunchKernel", kernel, _SIDE, 1, 1, _SIDE, 1, 1, 0, None, pointers, None)
        cuda("cuCtxSynchronize")

    multiply()
    print(READY, flush=True)
    while not select.select([sys.stdin], [], [], 0)[0]:
        multiply()


if __name__ == "__main__":
    try:
        _run(int(sys.argv[1]), Path(*sys.argv[2:]))
    except RuntimeError as error:
        print(error, flush=True)
        sys.exit(1)
