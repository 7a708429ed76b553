"""`reslice selftest`: tries a real GPU in every way that changes none of its settings."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from reslice.cli.errors import InputError, fail


def command(
    gpu: Annotated[
        int,
        typer.Option(envvar="RESLICE_GPU", min=0, help="The index of the GPU to run CUDA on."),
    ] = 0,
    driver_root: Annotated[
        Path | None,
        typer.Option(
            envvar="RESLICE_DRIVER_ROOT",
            help="The driver's root, such as /run/nvidia/driver. Default: the loader finds NVML.",
        ),
    ] = None,
) -> None:
    """Try this machine's GPUs, and print a record. Changes no setting."""
    import pynvml

    from reslice.agent.hardware.nvml.inventory import take_inventory
    from reslice.cli.selftest.checks import Report, agent_reads, perform_checks
    from reslice.model.text import counted

    try:
        inventory = take_inventory(driver_root)
    except (pynvml.NVMLError, OSError) as error:
        fail(f"cannot use the NVIDIA driver: {error}")
    if gpu >= len(inventory.gpus):
        raise InputError(f"there is no GPU {gpu} among {counted(len(inventory.gpus), 'GPU')}")
    # So that the CUDA process and the MPS daemon are ended on the way out.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        calls, checks = agent_reads(), []
        for check in perform_checks(inventory, gpu, driver_root):
            typer.echo(check.line(), err=True)
            checks.append(check)
    finally:
        signal.signal(signal.SIGTERM, before)
    report = Report(**dict(inventory), checks=tuple(checks), calls=calls)
    print(report.model_dump_json(indent=1, exclude_defaults=True))
    raise typer.Exit(int(any(check.outcome == "failed" for check in checks)))
