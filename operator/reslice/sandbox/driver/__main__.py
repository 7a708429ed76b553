"""Runs a module on simulated GPUs: `python -m reslice.sandbox.driver MACHINE MODULE ...`."""

import runpy
import sys
from pathlib import Path

from reslice.sandbox.driver import Machine

if __name__ == "__main__":
    Machine(Path(sys.argv[1])).install()
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__")
