"""`reslice completion`, and the program that kubectl asks for a plugin's completions."""

import os
import shlex
import sys
from enum import StrEnum
from typing import Annotated

import typer
from typer.completion import (  # type: ignore[attr-defined]
    completion_init,
    get_completion_script,
)

_VARIABLE = "_RESLICE_COMPLETE"


class Shell(StrEnum):
    BASH = "bash"
    ZSH = "zsh"
    FISH = "fish"
    POWERSHELL = "powershell"


def register_shells() -> None:
    """Typer does this only together with flags of its own, which edit the user's profile."""
    completion_init()


def command(shell: Annotated[Shell, typer.Argument(help="The shell to complete in.")]) -> None:
    """Print a script for shell completion. In bash: source <(reslice completion bash)"""
    typer.echo(get_completion_script(prog_name="reslice", complete_var=_VARIABLE, shell=shell))


def for_kubectl() -> None:
    """kubectl passes the words after `reslice`, and reads one candidate from each line."""
    from reslice.cli.main import app

    words = ["reslice", *(sys.argv[1:] or [""])]
    os.environ[_VARIABLE] = "complete_bash"
    os.environ |= {"COMP_WORDS": shlex.join(words), "COMP_CWORD": str(len(words) - 1)}
    app(prog_name="reslice")
