"""`python -m tests.agent.metering.staged PROC MODULE ...` runs a module with another /proc."""

import runpy
import sys
from pathlib import Path

from reslice.agent.metering import processes

if __name__ == "__main__":
    processes.PROC = Path(sys.argv[1])
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__")
