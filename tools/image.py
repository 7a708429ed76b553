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
from tools.lock import LOCK

# A command imports these only when it runs, so --help would miss a missing dependency.
_PROCESSES = "reslice.planner.handlers", "reslice.agent.handlers", "reslice.webhook.handlers"
_MACHINES = "x86_64", "aarch64"
_GLIBC_MINOR = 41  # Of Debian 13, the image's base.


def _copy_context(target: Path) -> None:
    """.dockerignore leaves out everything, and then names what is let in."""
    for name in re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(ROOT / name, target)


def _check_wheels(pip: Path, folder: Path) -> None:
    """Download the locked wheels for each architecture, since the image has no compiler."""
    files = [f"--requirement={LOCK / name}.txt" for name in ("runtime", "build")]
    for machine in _MACHINES:
        print("Downloading the wheels for", machine, flush=True)
        tags = [f"manylinux_2_{minor}" for minor in range(17, _GLIBC_MINOR + 1)]
        platforms = [f"--platform={tag}_{machine}" for tag in (*tags, "manylinux2014")]
        flags = "--quiet", "--require-hashes", "--only-binary=:all:", f"--dest={folder}"
        subprocess.run([pip, "download", *flags, *platforms, *files], check=True)


def check(root: Path) -> None:
    dockerfile = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    dockerfile = re.sub(r"(?<=[ =])/(opt|source)\b", rf"{root}/\1", dockerfile)
    (build_stage,) = re.findall(r"^FROM \S+ AS build$(.+?)^FROM ", dockerfile, re.M | re.DOTALL)
    (programs,) = re.findall(r"^ENV PATH=(.+):\$PATH$", dockerfile, re.MULTILINE)
    (entry_point,) = map(json.loads, re.findall(r"^ENTRYPOINT (.+)$", dockerfile, re.MULTILINE))
    (root / "source").mkdir()
    _copy_context(root / "source")
    # The rest of the environment stays, since it may tell pip where its index is.
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    for step in re.findall(r"^RUN (.+)$", build_stage, re.MULTILINE):
        script = re.sub(r"^python ", '"$0" ', step)
        subprocess.run(["sh", "-c", script, sys.executable], env=clean, check=True)
    _check_wheels(Path(programs, "pip"), root / "wheels")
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
