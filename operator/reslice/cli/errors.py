"""How a command fails. `main.Commands` turns these errors into a message and a status."""

from typing import NoReturn

import typer

from reslice.model.text import printable


class InputError(Exception):
    """Something is wrong with what the user gave. The message says what, and where."""


class ClusterError(Exception):
    """The cluster cannot be reached, or refuses."""


def warn(message: object) -> None:
    typer.echo(f"reslice: {printable(str(message), 1000)}", err=True)


def fail(message: object, status: int = 1) -> NoReturn:
    lines = (printable(line, 1000) for line in str(message).split("\n"))
    typer.echo("reslice: " + "\n".join(lines), err=True)
    raise typer.Exit(status)
