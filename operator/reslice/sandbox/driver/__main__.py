"""Runs a module on simulated GPUs: `python -m reslice.sandbox.driver MACHINE MODULE ...`.

MACHINE is a machine's folder, or a file that `reslice doctor --local` printed.
"""

import runpy
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from reslice.model.text import printable
from reslice.sandbox.driver import Machine


def _machine(path: Path, stack: ExitStack) -> Machine:
    if path.is_dir():
        return Machine(path)
    from reslice.sandbox.driver.replica import read_inventory, replica_of

    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="reslice-"))
    try:
        return replica_of(read_inventory(path), Path(folder))
    except (OSError, ValueError) as error:
        print(printable(f"reslice: {path}: {error}"), file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    with ExitStack() as stack:
        _machine(Path(sys.argv[1]), stack).install()
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__")
