"""Builds a simulated machine from what `reslice doctor --local` printed on a real one."""

import re
from pathlib import Path

import pynvml
import yaml

from reslice.agent.hardware.nvml.inventory import ARCHITECTURES, Inventory, ListedBoard, ListedGpu
from reslice.model.families import family_of, model_key
from reslice.model.profiles import compute_slices
from reslice.model.records import cause_of
from reslice.sandbox.driver.boards import Board, GpuProfile, SimulatedGpu, board_of
from reslice.sandbox.driver.machine import Machine

_FENCE = re.compile(r"^\s*```.*$", re.MULTILINE)
_MOST_COMPUTE_SLICES = 8


def read_inventory(path: Path) -> Inventory:
    """In YAML or JSON, also inside a bug report's code fence. Raises ValueError or OSError."""
    data = path.read_bytes()
    try:
        text = _FENCE.sub("", data.decode(yaml.reader.Reader(data).encoding or "utf-8"))
        # Copied from a web page, its indentation may be no-break spaces.
        return Inventory.model_validate(yaml.safe_load(text.replace("\xa0", " ")))
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None
    except ValueError as error:
        raise ValueError(f"not what `reslice doctor --local` prints: {cause_of(error)}") from None


def replica_of(inventory: Inventory, directory: Path) -> Machine:
    """UUIDs are new, nothing runs, and the GPUs have no links. Raises ValueError."""
    if [gpu.index for gpu in inventory.gpus] != list(range(len(inventory.gpus))):
        raise ValueError("the GPUs must be numbered from 0, in order")
    boards = [_board(board, inventory) for board in inventory.boards]
    machine = Machine.create(
        directory,
        [_simulated(gpu, boards) for gpu in inventory.gpus],
        old_driver=any(board.profiles == () for board in inventory.boards),
        version=inventory.driver,
    )
    for gpu in inventory.gpus:
        for instance, compute in gpu.instances.items():
            machine.add_instance(gpu.index, instance, compute)
        if gpu.board is None:
            machine.lose_gpu(gpu.index)
        elif gpu.error:
            # Only the listing of instances or processes can fail once the board has been read.
            call = "nvmlDeviceGetGpuInstances"
            machine.trouble.fail(call, _code_of(gpu.error), times=None, gpu=gpu.index)
    return machine


def _simulated(gpu: ListedGpu, boards: list[Board]) -> SimulatedGpu:
    if gpu.board is None:
        return SimulatedGpu.without_mig()
    if gpu.board >= len(boards):
        raise ValueError(f"GPU {gpu.index} has board {gpu.board}, which is not listed")
    return SimulatedGpu(
        "", gpu.mig, vm=gpu.vm, board=boards[gpu.board], switch_pending=gpu.switch_pending
    )


def _board(listed: ListedBoard, inventory: Inventory) -> Board:
    if listed.architecture not in ARCHITECTURES.values():
        raise ValueError(f"NVML knows no architecture {listed.architecture!r}")
    is_ampere, family = listed.architecture == "ampere", family_of(listed.model)
    return Board(
        listed.model,
        listed.memory_mib,
        family.mode_change_needs_reset if family else is_ampere,
        family.mode_survives_reboot if family else is_ampere,
        () if listed.profiles is None else _profiles(listed, inventory),
        listed.architecture,
    )


def _profiles(listed: ListedBoard, inventory: Inventory) -> list[GpuProfile]:
    """An older driver shows them only on the GPUs whose MIG is on."""
    twins = (
        b for b in (listed, *inventory.boards) if model_key(b.model) == model_key(listed.model)
    )
    profiles = next((board.profiles for board in twins if board.profiles), None)
    if profiles is None and family_of(listed.model):
        return list(board_of(SimulatedGpu(listed.model)).profiles)
    if profiles is None:
        raise ValueError(
            f"the profiles of {listed.model} are unknown; take the inventory with MIG on"
        )
    if not listed.memory_mib:
        raise ValueError(f"{listed.model} has profiles, but no memory")
    if odd := [p.name for p in profiles if compute_slices(p.name) > _MOST_COMPUTE_SLICES]:
        raise ValueError(f"NVML has no compute profile for {odd[0]}")
    return [
        GpuProfile(slices=compute_slices(profile.name), **profile.model_dump(by_alias=False))
        for profile in profiles
    ]


def _code_of(text: str) -> int:
    known = pynvml.NVMLError._errcode_to_string.items()
    return int(next((code for code, its in known if its == text), pynvml.NVML_ERROR_UNKNOWN))
