"""A driver that is upgraded under the agent: on the simulator, and with real shared libraries."""

import os
import shutil
import subprocess
import sys

import pynvml
import pytest

from reslice.agent.hardware.nvml.driver import MISMATCH, Driver, DriverError, LibraryReplacedError
from tests.agent.hardware.test_nvml import HALVES, UNKNOWN, read

WRONG_VERSION = pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH


def read_until_reopened(machine, driver):
    machine.trouble.fail("nvmlDeviceGetCount", UNKNOWN)
    read(driver)
    return read(driver)


def test_a_mismatch_ends_an_agent_whose_library_has_worked(boot, driver):
    machine = boot(HALVES)
    read(driver)
    machine.trouble.fail("nvmlInit", WRONG_VERSION, None)
    with pytest.raises(LibraryReplacedError, match="ending, to load the new NVIDIA driver"):
        read_until_reopened(machine, driver)


def test_a_mismatch_from_the_start_is_reported_until_the_module_fits(boot, driver):
    machine = boot(HALVES)
    machine.trouble.fail("nvmlInit", WRONG_VERSION, None)
    for _ in range(3):
        with pytest.raises(DriverError, match=MISMATCH):
            read(driver)
    machine.trouble.heal()
    assert read(driver)[0].error is None


def test_a_library_that_the_loader_finds_replaced_ends_the_agent(boot):
    loads = []

    def load():
        loads.append(None)
        if len(loads) > 1:
            raise LibraryReplacedError("another file is there")

    machine, driver = boot(HALVES), Driver(load, lambda: None)
    read(driver)
    with pytest.raises(LibraryReplacedError, match="another file is there"):
        read_until_reopened(machine, driver)


STUB = """
#include <stdio.h>
#include <stdlib.h>
int nvmlInitWithFlags(unsigned flags) {
    int module = 0;
    FILE *file = fopen(getenv("MODULE"), "r");
    if (!file) return 9;
    if (fscanf(file, "%d", &module) != 1) abort();
    fclose(file);
    return module == VERSION ? 0 : 18;
}
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 0; return 0; }
"""
READER = """
import asyncio, sys
from reslice.agent.hardware.nvml.driver import Driver, DriverError
from reslice.cli.daemons import run_daemon

async def main():
    driver = Driver(lambda: None, lambda: None)
    for _ in sys.stdin:
        try:
            await driver.read()
        except DriverError as error:
            print(error, flush=True)

try:
    run_daemon(main())
except Exception as error:
    sys.exit(error.exit_code)
"""
OPENS, ENDS = "the NVIDIA driver finds no GPU", ""


class Host:
    """Its stub libraries open only under a kernel module of their own version."""

    def __init__(self, folder):
        self.folder, self.agent = folder, None

    def install(self, library, module):
        if library:
            build = ["cc", "-shared", "-fPIC", f"-DVERSION={library}", "-xc", "-", "-o", "new"]
            subprocess.run(build, input=STUB, text=True, cwd=self.folder, check=True)
            (self.folder / "new").replace(self.folder / "libnvidia-ml.so.1")
        if module:
            (self.folder / "module").write_text(str(module))

    def restart(self):
        self.stop()
        places = {"LD_LIBRARY_PATH": str(self.folder), "MODULE": str(self.folder / "module")}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-c", READER]
        self.agent = subprocess.Popen(command, env=os.environ | places, text=True, **pipes)

    def stop(self):
        if self.agent:
            self.agent.communicate(timeout=60)

    def reading(self):
        print(file=self.agent.stdin, flush=True)
        return self.agent.stdout.readline().strip()


@pytest.mark.skipif(not shutil.which("cc"), reason="builds shared libraries")
@pytest.mark.parametrize(
    ("before", "first", "after"),
    [
        ((570, 570), OPENS, (580, 580)),
        ((570, None), "Driver Not Loaded", (580, 580)),
        ((580, 570), MISMATCH, (570, None)),
    ],
    ids=["upgraded", "started during the upgrade", "packages rolled back"],
)
def test_an_agent_with_a_stale_library_ends_and_the_next_one_works(tmp_path, before, first, after):
    host = Host(tmp_path)
    host.install(*before)
    host.restart()
    try:
        assert first in host.reading()
        assert first in host.reading()
        host.install(*after)
        assert host.reading() == ENDS
        assert host.agent.wait(60) == 1
        assert host.agent.stderr.read().startswith("reslice: ending, to load the new NVIDIA driver")
        host.restart()
        assert host.reading() == OPENS
    finally:
        host.stop()
