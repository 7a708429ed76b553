"""What someone who is used to kubectl expects of every command."""

import os
import sys
from typing import Any

import typer
from typer.core import TyperGroup

from reslice.cli.completion import register_shells
from reslice.cli.errors import ClusterError, InputError, fail, warn

CLOSED_PIPE = 141
"""What a shell reports of a program that SIGPIPE has ended."""

_GLOBAL_FLAGS = ("--kubeconfig", "--context", "--namespace", "-n")


class Commands(TyperGroup):
    def main(self, *args: Any, **options: Any) -> Any:
        register_shells()
        return super().main(*args, **options)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if ctx.info_name == "kubectl-reslice":
            ctx.info_name = "kubectl reslice"
        return super().parse_args(ctx, command_first(args))

    def invoke(self, ctx: Any) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()  # At exit, a failure would be too late to handle.
        except (InputError, ClusterError) as error:
            warn(error)
            raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
        except BrokenPipeError:
            _discard_output()
            raise typer.Exit(CLOSED_PIPE) from None
        except OSError as error:
            _discard_output()
            fail(error)


def command_first(args: list[str]) -> list[str]:
    """`--context x status` means `status --context x`, so that an alias can hold the flag."""
    at = 0
    while at < len(args) and args[at].partition("=")[0] in _GLOBAL_FLAGS:
        at += 1 if "=" in args[at] else 2
    return [args[at], *args[:at], *args[at + 1 :]] if at < len(args) else args


def _discard_output() -> None:
    """Python would try again at exit, and complain."""
    if sys.stdout is sys.__stdout__:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
