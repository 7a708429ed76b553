"""`reslice simulate`."""

from pathlib import Path
from typing import Annotated

import typer

from reslice.cli.errors import fail
from reslice.cli.options import BackendName, Format, Output


def command(
    trace: Annotated[
        Path,
        typer.Argument(
            metavar="TRACE.csv",
            help="One pod a row: name, arrival_s, duration_s, profile and, optionally, count "
            "and gang.",
        ),
    ],
    nodes: Annotated[
        int, typer.Option(envvar="RESLICE_NODES", min=1, max=5000, help="How many nodes.")
    ],
    gpus_per_node: Annotated[
        int,
        typer.Option(envvar="RESLICE_GPUS_PER_NODE", min=1, max=64, help="GPUs in each node."),
    ],
    model: Annotated[
        str,
        typer.Option(
            envvar="RESLICE_MODEL", metavar="NAME", help="The GPU model, such as H100-80GB."
        ),
    ],
    static: Annotated[
        list[str] | None,
        typer.Option(
            envvar="RESLICE_STATIC",
            metavar="LAYOUT",
            help="Also compare with this fixed layout, such as 3g.40gb,2g.20gb,1g.10gb:2. "
            "Repeat it to give each node's GPUs several layouts in turn.",
        ),
    ] = None,
    ordered: Annotated[
        bool,
        typer.Option(
            "--ordered",
            envvar="RESLICE_ORDERED",
            help="Replay under a policy with ordered: true, so that the planner says who is next.",
        ),
    ] = False,
    known_durations: Annotated[
        bool,
        typer.Option(
            "--known-durations",
            envvar="RESLICE_KNOWN_DURATIONS",
            help="Let every pod state its true duration. Implies --ordered.",
        ),
    ] = False,
    backend: Annotated[
        BackendName,
        typer.Option(envvar="RESLICE_BACKEND", help="How the nodes hand devices to the kubelet."),
    ] = BackendName.DEVICE_PLUGIN,
    log: Annotated[
        Path | None,
        typer.Option(
            envvar="RESLICE_LOG",
            metavar="FILE",
            help="Write when and where each pod starts under reslice, as JSON lines.",
        ),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(
            envvar="RESLICE_PLOT",
            metavar="FILE",
            help="Draw the comparison, as .png, .svg or .pdf. Needs the plot extra.",
        ),
    ] = None,
    output: Output = Format.TEXT,
) -> None:
    """Replay a trace, to see what reslice would gain. Runs the planner's code, with no cluster."""
    from reslice.cli.simulate import files
    from reslice.cli.simulate.report import compare, print_json, print_text
    from reslice.planning.replay.fleet import fleet_of, static_layouts
    from reslice.planning.replay.machines import ReplayError
    from reslice.planning.replay.objects import KNOWN_DURATIONS, Mode
    from reslice.planning.replay.summary import format_log

    try:
        fleet = fleet_of(nodes, gpus_per_node, model)
        layouts = static_layouts(static, fleet) if static else ()
        parsed = files.read_trace(trace, fleet)
        files.check_outputs(trace, log, plot)
    except ValueError as error:
        fail(error, 2)
    mode = KNOWN_DURATIONS if known_durations else Mode(ordered)
    mode = mode._replace(dra=backend is BackendName.DRA)
    try:
        comparison = compare(parsed, fleet, layouts, mode)
    except ReplayError as error:
        fail(f"the replay stopped at a fault in the planner: {error}")
    try:
        if log:
            log.write_text(format_log(comparison.runs["reslice"].starts))
        if plot:
            from reslice.cli.simulate.plot import draw

            draw(comparison).savefig(plot)
    except OSError as error:
        fail(f"cannot write the log or the plot: {error}")
    (print_json if output is Format.JSON else print_text)(comparison)
