"""`reslice webhook`."""

from pathlib import Path
from typing import Annotated

import typer

from reslice.cli.daemons import ProbeAddress, checked_address, run_daemon
from reslice.cli.logs import LogFormat, LogFormatOption
from reslice.cli.options import USUAL_SCHEDULER_NAMES, SchedulerNames, scheduler_names_in
from reslice.model.durations import parse_duration
from reslice.model.text import quoted


def _seconds(text: str, flag: str) -> float:
    seconds = parse_duration(text)
    if seconds is None or not 1 <= seconds <= 36500 * 86400:
        message = f"{quoted(text)} is not a duration such as 90s, 5m or 365d"
        raise typer.BadParameter(message, param_hint=flag)
    return seconds


def _port_named(address: str) -> str:
    if not checked_address(address) or not int(address.rpartition(":")[2]):
        raise typer.BadParameter("expected HOST:PORT, such as :9443")
    return address


def _known_models(text: str) -> list[str]:
    from reslice.model.families import family_of

    models = [model.strip() for model in text.split(",") if model.strip()]
    for model in models:
        if not family_of(model):
            message = f"{quoted(model)} is no model that `reslice geometries` lists"
            raise typer.BadParameter(message, param_hint="--assume-model")
    return models


def command(
    address: Annotated[
        str,
        typer.Option(
            envvar="RESLICE_ADDRESS",
            metavar="HOST:PORT",
            callback=_port_named,
            help="Serve the API server's calls here, over TLS.",
        ),
    ],
    certificate_dir: Annotated[
        Path | None,
        typer.Option(
            envvar="RESLICE_CERTIFICATE_DIR",
            help="A folder with tls.crt and tls.key. Default: issue its own, and keep the "
            "caBundle up to date.",
        ),
    ] = None,
    certificate_lifetime: Annotated[
        str,
        typer.Option(
            envvar="RESLICE_CERTIFICATE_LIFETIME", metavar="TIME", help="Of one that it issues."
        ),
    ] = "365d",
    stale_after: Annotated[
        str,
        typer.Option(
            envvar="RESLICE_STALE_AFTER",
            metavar="TIME",
            help="Without a planner for this long, stop gating pods and release the gated ones.",
        ),
    ] = "5m",
    assume_model: Annotated[
        str,
        typer.Option(
            envvar="RESLICE_ASSUME_MODEL",
            metavar="MODEL,...",
            help="The GPUs of pools that scale to zero, for requests that no present node holds.",
        ),
    ] = "",
    volcano_memory_factor: Annotated[
        int,
        typer.Option(
            envvar="RESLICE_VOLCANO_MEMORY_FACTOR",
            min=1,
            max=1 << 20,
            help="MiB in one unit of volcano.sh/vgpu-memory: Volcano's gpuMemoryFactor.",
        ),
    ] = 1,
    scheduler_names: SchedulerNames = USUAL_SCHEDULER_NAMES,
    probe_address: ProbeAddress = None,
    log_format: LogFormatOption = LogFormat.TEXT,
) -> None:
    """Run the admission webhook. It translates requests by memory, and gates pods."""
    models = _known_models(assume_model)
    lifetime = _seconds(certificate_lifetime, "--certificate-lifetime")
    stale = _seconds(stale_after, "--stale-after")
    from reslice.webhook.handlers import Options, run_webhook

    options = Options(
        address,
        probe_address,
        certificate_dir,
        lifetime,
        stale,
        models,
        volcano_memory_factor,
        scheduler_names_in(scheduler_names),
    )
    run_daemon(run_webhook(options), log_format)
