"""`reslice status`."""

import re
from enum import StrEnum
from typing import Annotated

import typer

from reslice.cli.options import (
    AssumedMode,
    Context,
    Files,
    Kubeconfig,
    OnlyNamespace,
    mig_mode_option,
    output_option,
)


class Form(StrEnum):
    TEXT = "text"
    WIDE = "wide"
    JSON = "json"


def command(
    nodes: Annotated[
        list[str] | None, typer.Argument(metavar="NODE", help="Default: every GPU node.")
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", envvar="RESLICE_WATCH", help="Show every change.")
    ] = False,
    namespace: OnlyNamespace = None,
    usage: Annotated[
        bool,
        typer.Option(
            envvar="RESLICE_USAGE", help="Ask the agents what containers use of shared devices."
        ),
    ] = True,
    files: Files = None,
    output: Annotated[
        Form, output_option("Wide draws every node, however many. JSON leaves nothing out.")
    ] = Form.TEXT,
    mig_mode: Annotated[
        AssumedMode,
        mig_mode_option("The migMode to assume where the files hold no PartitionPolicy."),
    ] = AssumedMode.KEEP,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Show the GPUs, who holds them and who waits."""
    from reslice.cli.inputs.cluster import load
    from reslice.cli.status.facts import Question, overview_of
    from reslice.cli.status.showing import show
    from reslice.planning.gc_pause import gc_paused

    if watch and files:
        raise typer.BadParameter("saved files do not change; leave out -f", param_hint="--watch")
    # kubectl prints a node's name as node/NAME.
    names = tuple(dict.fromkeys(re.sub("^nodes?/", "", name) for name in nodes or ()))
    question = Question(names, namespace, output == Form.JSON, output == Form.WIDE, usage)
    if files:
        with gc_paused():
            overview = overview_of(load(files, None, None, mig_mode), question)
            overview.check_names()
        show(overview, {})
        return

    import asyncio

    from reslice.cli.status.live import follow, look

    asyncio.run((follow if watch else look)(question, kubeconfig, context))
