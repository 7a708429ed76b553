"""Stand-ins for libcuda, the MPS daemon and GPM. They show only that the checks judge rightly."""

import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import pynvml

from reslice.sandbox.driver.arguments import put_handle, target

LIBCUDA = r"""
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
static size_t taken;
static void tell(int percent) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d", getenv("PROGRAMS"), getpid());
    FILE *file = fopen(path, "a");
    fprintf(file, "%s %zu %d\n", getenv("CUDA_VISIBLE_DEVICES"), taken >> 20, percent);
    fclose(file);
    strcat(path, percent ? ".busy" : ".idle");
    while (access(path, F_OK)) usleep(1000);  /* Until the simulator has it. */
}
int cuInit(unsigned flags) { return getenv("NO_FABRIC") ? 802 : 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = &taken; return 0; }
int cuCtxSetCurrent(void *context) { return context != &taken; }
int cuCtxSynchronize(void) { return 0; }
int cuMemAlloc_v2(uint64_t *memory, size_t bytes) {
    char path[4096];
    size_t limit = 0;
    snprintf(path, sizeof path, "%s/limit", getenv("CUDA_MPS_PIPE_DIRECTORY"));
    FILE *file = fopen(path, "r");
    if (file && fscanf(file, "%zu", &limit) == 1 && bytes > limit << 20) return 2;
    *memory = 1ull << 40;
    taken = bytes;
    tell(0);
    return 0;
}
int cuMemsetD8_v2(uint64_t memory, char value, size_t n) { return memory >> 40 != 1 || n > taken; }
int cuModuleLoadData(const char **module, const char *ptx) { *module = ptx; return 0; }
int cuModuleGetFunction(void **kernel, char *ptx, char *name) {
    return !(*kernel = strstr(ptx, name));
}
int cuLaunchKernel(void *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, void *stream, void **values, void **extra) {
    static int launches;
    uint64_t a = *(uint64_t *)values[0], c = *(uint64_t *)values[1], n = *(unsigned *)values[2];
    if (gx != n || bx != n || c < a + 4 * n * n || c + 4 * n * n > a + taken) return 700;
    if (!launches++) tell(97);
    usleep(1000);
    return stream || extra;
}
int cuGetErrorName(int status, const char **name) {
    *name = status == 2 ? "CUDA_ERROR_OUT_OF_MEMORY" : NULL;
    return !*name;
}
"""
MPS_CONTROL = """#!/bin/sh
[ "$1" = -d ] && command=-d || read -r command device limit
echo "$command $CUDA_MPS_PIPE_DIRECTORY" >> "$MPS_LOG"
case $command,$MPS_FLAW in
  -d,start) exit 1 ;;
  set_default_device_pinned_mem_limit,) echo "$limit" > "$CUDA_MPS_PIPE_DIRECTORY/limit" ;;
  get_server_list,|get_server_list,limit) echo 4711 ;;
esac
"""


def build(folder):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=LIBCUDA, text=True, check=True)
    (folder / "nvidia-cuda-mps-control").write_text(MPS_CONTROL)
    (folder / "nvidia-cuda-mps-control").chmod(0o755)


@contextmanager
def mirrored(machine, folder):
    """Shows the stand-in's live programs on the simulator's GPU 0."""

    def follow():
        shown = {}
        while not over.wait(0.005):
            for file in folder.glob("*[0-9]"):
                pid, lines = int(file.name), file.read_text().splitlines()
                state = lines[-1] if lines and Path(f"/proc/{pid}").exists() else None
                if state != shown.get(pid):
                    shown[pid] = state
                    machine.end_process(pid)
                    machine.set_utilisation(0, 0)
                    if state:
                        uuid, mib, percent = state.split()
                        machine.start_process(uuid, pid=pid, memory_mib=int(mib) + 400)
                        machine.set_utilisation(0, int(percent))
                        file.with_suffix(".busy" if int(percent) else ".idle").touch()

    over, thread = threading.Event(), threading.Thread(target=follow)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def add_gpm(machine):
    """To the installed simulator. Returns the samples that are still allocated."""
    samples = []

    def allocate(out):
        samples.append(len(samples) + 1)
        put_handle(target(out), samples[-1])

    def metrics(query):
        for metric in target(query).metrics[: target(query).numMetrics]:
            is_known = metric.metricId == pynvml.NVML_GPM_METRIC_SM_UTIL
            metric.value = machine.gpu(0).utilisation if is_known else float("nan")

    calls = {
        "QueryDeviceSupport": lambda _, out: setattr(target(out), "isSupportedDevice", 1),
        "SampleAlloc": allocate,
        "SampleGet": lambda *_: None,
        "SampleFree": lambda _: samples.pop(),
        "MetricsGet": metrics,
    }
    for name, call in calls.items():
        setattr(pynvml.nvmlLib, f"nvmlGpm{name}", lambda *them, call=call: (call(*them), 0)[1])
    return samples
