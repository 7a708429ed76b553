"""The `reslice` command. Each command imports what it needs when it runs, so help is quick."""

from importlib.metadata import version as installed_version
from typing import Annotated

import typer

from reslice.cli import agent, demo, explain, geometries, plan, planner, release, simulate, webhook

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("demo")(demo.command)
app.command("plan")(plan.command)
app.command("explain")(explain.command)
app.command("geometries")(geometries.command)
app.command("simulate")(simulate.command)
app.command("release")(release.command)
app.command("planner")(planner.command)
app.command("agent")(agent.command)
app.command("webhook")(webhook.command)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(installed_version("reslice"))
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Carve NVIDIA GPUs into the MIG slices that pending pods ask for."""
