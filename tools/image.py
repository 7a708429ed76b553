"""Runs the Dockerfile's Python steps and its entry point with no container engine.

The base images, nvidia-ctk and the image's user are not checked.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools import ROOT

# A command imports these only when it runs, so --help would miss a missing dependency.
_PROCESSES = "reslice.planner.process", "reslice.agent.loop", "reslice.webhook.process"


def _copy_context(target: Path) -> None:
    """.dockerignore leaves out everything, and then names what is let in."""
    for name in re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(ROOT / name, target)


def check(root: Path) -> None:
    dockerfile = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    dockerfile = re.sub(r"(?<=[ =])/(opt|source)\b", rf"{root}/\1", dockerfile)
    (install,) = re.findall(r"^RUN python (.+)$", dockerfile, re.MULTILINE)
    (programs,) = re.findall(r"^ENV PATH=(.+):\$PATH$", dockerfile, re.MULTILINE)
    (entry_point,) = map(json.loads, re.findall(r"^ENTRYPOINT (.+)$", dockerfile, re.MULTILINE))
    (root / "source").mkdir()
    _copy_context(root / "source")
    # The rest of the environment stays, since it may tell pip where its index is.
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(["sh", "-c", f'"$0" {install}', sys.executable], env=clean, check=True)
    shutil.rmtree(root / "source")  # The last stage has none.
    for command in (
        [*entry_point, "--help"],
        [*entry_point, "geometries"],
        [*entry_point, "plan", "-f", str(ROOT / "examples/cluster/nodes.yaml")],
        ["python", "-c", f"import {', '.join(_PROCESSES)}"],
    ):
        print("Running", *command, flush=True)
        subprocess.run(
            command, env={"PATH": programs}, cwd=root, stdout=subprocess.DEVNULL, check=True
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        check(Path(scratch))
