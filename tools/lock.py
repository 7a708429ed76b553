"""Writes requirements/, the lock: one resolution of pyproject.toml, with a file for each use.

Locked versions stay if they still fit. Arguments name the packages to upgrade, or are `all`.
"""

import re
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

from tools import ROOT

LOCK = ROOT / "requirements"
_HEADER = "# Generated from pyproject.toml by `make lock`. Do not edit.\n"


@dataclass(frozen=True)
class Group:
    """A file of the lock. It has what `requirements` need beyond the files that it includes."""

    name: str
    requirements: list[str]
    includes: tuple[str, ...] = ()


def groups() -> list[Group]:
    """Return the lock's files, each after those that it includes."""
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = pyproject["project"]["optional-dependencies"]
    return [
        Group("runtime", pyproject["project"]["dependencies"]),
        Group("build", pyproject["build-system"]["requires"]),
        # hatchling asks for editables only when it links a clone, as the Makefile has it do.
        Group("sandbox", [*extras["sandbox"], "editables"], ("runtime", "build")),
        Group("dev", extras["dev"] + extras["plot"], ("sandbox",)),
        Group("bench", extras["bench"], ("dev",)),
    ]


def entries(text: str) -> list[str]:
    """Split a requirements file into its pins, each with its hashes."""
    return re.findall(r"^\w.*\n(?: +--hash=.*\n)*", text, re.MULTILINE)


def locked(name: str) -> list[str]:
    """Return the entries that pip reads from a file of the lock, included ones too."""
    text = (LOCK / f"{name}.txt").read_text()
    included = re.findall(r"^-r (\w+)\.txt$", text, re.MULTILINE)
    return [entry for other in included for entry in locked(other)] + entries(text)


def _resolve(requirements: list[str], *flags: str) -> str:
    """Pin them for every platform and every Python that pyproject.toml allows."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--universal"]
    command += ["--python-version=3.11", "--no-header", "--no-annotate", *flags]
    return subprocess.check_output(command, input="\n".join(requirements), text=True)


def write(upgrades: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        # uv prefers the versions that it finds in its output file.
        pins = Path(scratch, "pins.txt")
        if upgrades != ["all"]:
            old = [entry for file in LOCK.glob("*.txt") for entry in entries(file.read_text())]
            pins.write_text("".join(old))
        _resolve(
            [requirement for group in groups() for requirement in group.requirements],
            f"--output-file={pins}",
            *(f"--upgrade-package={name}" for name in upgrades),
        )
        resolved = [
            (group, _resolve(group.requirements, f"--constraints={pins}", "--generate-hashes"))
            for group in groups()
        ]
    for group, text in resolved:
        included = {entry for name in group.includes for entry in locked(name)}
        lines = [_HEADER, *(f"-r {name}.txt\n" for name in group.includes)]
        lines += [entry for entry in entries(text) if entry not in included]
        (LOCK / f"{group.name}.txt").write_text("".join(lines))


if __name__ == "__main__":
    write(sys.argv[1:])
