"""`reslice doctor`. `reading` gathers the facts, pure checks judge them, and `report` prints."""

from pathlib import Path
from typing import Annotated

import typer

from reslice.cli.errors import fail
from reslice.cli.options import Context, Format, Kubeconfig, Output


def command(
    local: Annotated[
        bool,
        typer.Option(
            "--local",
            envvar="RESLICE_LOCAL",
            help="List this machine's GPUs for a bug report, and leave the cluster alone.",
        ),
    ] = False,
    driver_root: Annotated[
        Path | None,
        typer.Option(
            envvar="RESLICE_DRIVER_ROOT",
            help="With --local: the driver's root, such as /run/nvidia/driver. "
            "Default: the loader finds NVML.",
        ),
    ] = None,
    output: Output = Format.TEXT,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Find what keeps reslice from working, and print the fixes. Changes nothing."""
    as_json = output == Format.JSON
    blocked = _local(driver_root, as_json) if local else _cluster(kubeconfig, context, as_json)
    raise typer.Exit(int(blocked))


def _cluster(kubeconfig: Path | None, context: str | None, as_json: bool) -> bool:
    import asyncio

    from reslice.cli.doctor import report
    from reslice.cli.doctor.checks import examine
    from reslice.cli.doctor.findings import blocks
    from reslice.cli.doctor.reading import gather_facts
    from reslice.planning.gc_pause import gc_paused

    with gc_paused():
        facts = asyncio.run(gather_facts(kubeconfig, context))
    findings = examine(facts)
    # A pasted command must reach the cluster that was examined.
    target = {
        "--kubeconfig": kubeconfig and kubeconfig.expanduser().absolute(),
        "--context": context,
    }
    flags = [f"{flag}={value}" for flag, value in target.items() if value]
    (report.print_json if as_json else report.show)(facts, findings, flags)
    return blocks(findings)


def _local(driver_root: Path | None, as_json: bool) -> bool:
    import pynvml

    from reslice.agent.hardware.nvml.inventory import take_inventory
    from reslice.cli.doctor import local
    from reslice.cli.doctor.findings import blocks

    try:
        inventory = take_inventory(driver_root)
    except (pynvml.NVMLError, OSError) as error:
        fail(
            f"cannot use the NVIDIA driver: {error}\nIf the GPU Operator runs the driver, try: "
            "sudo reslice doctor --local --driver-root /run/nvidia/driver"
        )
    findings = local.examine(inventory, driver_root)
    print((local.as_json if as_json else local.as_yaml)(inventory, findings))
    return blocks(findings)
