"""The `reslice` command. Each command imports what it needs when it runs, so help is quick."""

from typing import Annotated

import typer

from reslice.cli import (
    agent,
    completion,
    demo,
    doctor,
    explain,
    geometries,
    importing,
    plan,
    planner,
    release,
    selftest,
    simulate,
    status,
    webhook,
)
from reslice.cli.habits import Commands

app = typer.Typer(
    cls=Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("demo")(demo.command)
app.command("doctor")(doctor.command)
app.command("selftest")(selftest.command)
app.command("status")(status.command)
app.command("plan")(plan.command)
app.command("explain")(explain.command)
app.command("geometries")(geometries.command)
app.command("import")(importing.command)
app.command("simulate")(simulate.command)
app.command("release")(release.command)
app.command("completion")(completion.command)
app.command("planner")(planner.command)
app.command("agent")(agent.command)
app.command("webhook")(webhook.command)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(version("reslice"))
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Carve NVIDIA GPUs into the MIG slices that pending pods ask for."""
