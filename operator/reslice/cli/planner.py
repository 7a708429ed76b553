"""`reslice planner`."""

from typing import Annotated

import typer

from reslice.cli.daemons import MetricsAddress, ProbeAddress, run_daemon
from reslice.cli.logs import LogFormat, LogFormatOption
from reslice.cli.options import USUAL_SCHEDULER_NAMES, SchedulerNames, scheduler_names_in


def command(
    nominate: Annotated[
        bool,
        typer.Option(
            envvar="RESLICE_NOMINATE",
            help="Steer each pod to the node that carves for it, with status.nominatedNodeName.",
        ),
    ] = True,
    identity: Annotated[
        str | None,
        typer.Option(
            envvar="RESLICE_IDENTITY",
            help="This planner's name in the Lease. A restart under the same name leads again at "
            "once, so no two running planners may share one. Default: unique to this process.",
        ),
    ] = None,
    scheduler_names: SchedulerNames = USUAL_SCHEDULER_NAMES,
    probe_address: ProbeAddress = None,
    metrics_address: MetricsAddress = None,
    log_format: LogFormatOption = LogFormat.TEXT,
) -> None:
    """Run the planner. It decides the layouts. Of several, one leads and the others stand by."""
    import secrets
    import socket

    from reslice.planner.handlers import run_planner

    identity = identity or f"{socket.gethostname()}_{secrets.token_hex(4)}"
    planner = run_planner(
        identity=identity,
        nominate=nominate,
        probe_address=probe_address,
        metrics_address=metrics_address,
        scheduler_names=scheduler_names_in(scheduler_names),
    )
    run_daemon(planner, log_format)
