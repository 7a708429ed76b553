"""Judges one machine's inventory against `geometries/`, and writes both for a bug report."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from reslice.agent.hardware.devices import STILL_PENDING
from reslice.agent.hardware.nvml.inventory import Inventory, ListedBoard, ListedGpu
from reslice.cli.doctor import report
from reslice.cli.doctor.findings import Command, Finding, Severity
from reslice.model.families import Family, family_of
from reslice.model.records import Json
from reslice.model.text import listed, printable

_DECISIVE = ("size", "starts", "limit")
_NO_PERMISSION = "Insufficient Permissions"


def examine(inventory: Inventory, driver_root: Path | None = None) -> list[Finding]:
    found = [finding for board in inventory.boards for finding in _compared(board)]
    for gpu in inventory.gpus:
        found += _problems(gpu, driver_root)
        if gpu.board is not None:
            found += _mode(gpu, inventory.boards[gpu.board])
    if not inventory.gpus:
        look = (Command(("lspci", "-d", "10de:")),)
        found.append(Finding(Severity.BLOCKER, "NoGpu", "The driver finds no GPU.", look=look))
    return found


def _compared(board: ListedBoard) -> Iterator[Finding]:
    model, family = board.model, family_of(board.model)
    if board.profiles is None:
        # A vGPU guest has a model with MIG, and no say in it.
        but = f", although a {family.family} should" if family else ""
        message = f"{model} has no MIG{but}. It can be offered whole or shared."
        yield Finding(Severity.WARNING if family else Severity.NOTE, "NoMig", message)
    elif not board.profiles:
        stand_in = "geometries/ stands in" if family and family.profiles else "none is known"
        message = (
            f"This driver lists no profiles of {model} while MIG is off, so nothing was compared. "
            f"Until MIG is on, {stand_in}."
        )
        yield Finding(Severity.NOTE, "ProfilesNotListed", message)
    elif not (family and family.profiles):
        message = (
            f"geometries/ has no profiles for {model}. The agent takes them from the driver, so it "
            "works all the same. Please send us this report."
        )
        yield Finding(Severity.NOTE, "UnknownModel", message)
    elif differences := list(_differences(board, family)):
        message = (
            f"{model} differs from the {family.family} of geometries/: "
            f"{listed(differences, 40, '; ')}. The driver prevails. Please send us this report."
        )
        yield Finding(Severity.WARNING, "GeometryDiffers", message)
    else:
        message = f"{model} has the profiles and placements of the {family.family} in geometries/."
        yield Finding(Severity.NOTE, "GeometryMatches", message)


def _differences(board: ListedBoard, family: Family) -> Iterator[str]:
    """Not in memory or multiprocessors, which vary a little from driver to driver."""
    ours = {profile.name: profile for profile in family.profiles}
    theirs = {profile.name: profile for profile in board.profiles or ()}
    yield from (f"the driver lacks {name}" for name in ours if name not in theirs)
    yield from (f"only the driver has {name}" for name in theirs if name not in ours)
    for name in (name for name in theirs if name in ours):
        for field in _DECISIVE:
            real, known = getattr(theirs[name], field), getattr(ours[name], field)
            if real != known:
                yield f"{name} has {field} {json.dumps(real)}, not {json.dumps(known)}"


def _problems(gpu: ListedGpu, driver_root: Path | None) -> Iterator[Finding]:
    if gpu.error == _NO_PERMISSION:
        message = f"Only root may list the instances of GPU {gpu.index}."
        root = [f"--driver-root={driver_root}"] if driver_root else []
        fix = (Command(("sudo", "reslice", "doctor", "--local", *root)),)
        yield Finding(Severity.WARNING, "NeedsRoot", message, fix=fix)
    elif gpu.error:
        message = f"GPU {gpu.index} cannot be read: {gpu.error}."
        yield Finding(Severity.BLOCKER, "GpuUnreadable", message, look=_smi(gpu))
    if split := [name for name, compute in gpu.instances.items() if compute == "partial"]:
        message = (
            f"On GPU {gpu.index}, someone has divided {listed(split)} into compute instances. The "
            "agent neither offers nor destroys those."
        )
        yield Finding(Severity.WARNING, "SplitInstance", message, look=_smi(gpu, "mig", "-lci"))


def _mode(gpu: ListedGpu, board: ListedBoard) -> Iterator[Finding]:
    needs_reset = board.architecture == "ampere" and board.profiles is not None
    if gpu.switch_pending:
        message = f"The MIG mode of GPU {gpu.index} was changed, and {STILL_PENDING}."
        yield Finding(Severity.WARNING, "SwitchPending", message, look=_smi(gpu, "-q"))
    elif gpu.vm and needs_reset and not gpu.mig:
        message = f"GPU {gpu.index} is in a virtual machine. For MIG, run this and reboot."
        yield Finding(Severity.NOTE, "NeedsReboot", message, fix=_smi(gpu, "-mig", "1"))


def _smi(gpu: ListedGpu, *words: str) -> tuple[Command, ...]:
    return (Command(("sudo", "nvidia-smi", *words, "-i", str(gpu.index))),)


def _plain(inventory: Inventory) -> Json:
    return inventory.model_dump(mode="json", exclude_defaults=True)


def as_json(inventory: Inventory, findings: Sequence[Finding]) -> str:
    return json.dumps(
        _plain(inventory) | {"findings": list(map(report.as_json, findings))}, indent=2
    )


class _OneLine(dict[str, object]):
    """A profile or a GPU."""


class _Dumper(yaml.SafeDumper):
    pass


_Dumper.add_representer(
    _OneLine, lambda dumper, row: dumper.represent_mapping("tag:yaml.org,2002:map", row, True)
)


def as_yaml(inventory: Inventory, findings: Sequence[Finding]) -> str:
    """The findings are comments, so that all of it can be pasted and loaded as it is."""
    plain = _plain(inventory)
    plain["gpus"] = list(map(_OneLine, plain["gpus"]))
    for board in (board for board in plain["boards"] if "profiles" in board):
        board["profiles"] = list(map(_OneLine, board["profiles"]))
    lines = ["# From `reslice doctor --local`. It has no UUID, serial number or host name."]
    lines.append(yaml.dump(plain, Dumper=_Dumper, sort_keys=False, width=1000))
    for finding in findings:
        text = printable(f"{finding.severity}: {finding.code}: {finding.message}", 4000)
        lines += textwrap.wrap(text, 100, initial_indent="# ", subsequent_indent="#   ")
        lines += [f"#   Fix: {command.text()}" for command in finding.fix]
        lines += [f"#   Look: {command.text()}" for command in finding.look]
    return "\n".join(lines)
