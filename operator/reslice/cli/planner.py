"""`reslice planner`."""

from typing import Annotated

import typer

from reslice.cli.daemons import ProbeAddress, run_daemon


def command(
    nominate: Annotated[
        bool,
        typer.Option(
            envvar="RESLICE_NOMINATE",
            help="Steer each pod to the node that carves for it, with status.nominatedNodeName.",
        ),
    ] = True,
    probe_address: ProbeAddress = None,
) -> None:
    """Run the planner: one per cluster. It decides the layouts."""
    from reslice.planner.loop import run_planner

    run_daemon(run_planner(nominate=nominate, probe_address=probe_address))
