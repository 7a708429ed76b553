"""What someone who is used to kubectl expects of every command."""

import os
import re
import sys
from itertools import chain
from typing import Any

import typer
from typer.core import TyperGroup

from reslice.cli.completion import register_shells
from reslice.cli.errors import ClusterError, InputError, fail, warn

CLOSED_PIPE = 141
"""What a shell reports of a program that SIGPIPE has ended."""

_LEADING_FLAG = re.compile(r"(--kubeconfig|--context|--namespace|-n)(=.*|(?<=-n).+)?")
_DAEMONS = ("planner", "agent", "webhook")
"""They would otherwise run on another cluster than the one named."""


class Commands(TyperGroup):
    def main(self, *args: Any, **options: Any) -> Any:
        register_shells()
        return super().main(*args, **options)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if ctx.info_name == "kubectl-reslice":
            ctx.info_name = "kubectl reslice"
        return super().parse_args(ctx, self._command_first(_without_equals(args)))

    def _command_first(self, args: list[str]) -> list[str]:
        """`--context x status` means `status --context x`, so that an alias can hold the flag.

        A command that has no use for such a flag does not get it.
        """
        leading = []
        while args and (flag := _LEADING_FLAG.fullmatch(args[0])):
            length = 1 if flag[2] else 2
            leading.append((flag[1], args[:length]))
            args = args[length:]
        if not args or args[0] not in self.commands:
            return args
        name, *rest = args
        known = {option for param in self.commands[name].params for option in param.opts}
        kept = (words for option, words in leading if option in known or name in _DAEMONS)
        return [name, *chain.from_iterable(kept), *rest]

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


def _without_equals(args: list[str]) -> list[str]:
    """kubectl takes `-o=json` for `-o json`, and typer for `-o =json`."""
    end = args.index("--") if "--" in args else len(args)
    parts = (arg.split("=", 1) if re.match("-[a-z]=", arg) else [arg] for arg in args[:end])
    return [*chain.from_iterable(parts), *args[end:]]


def _discard_output() -> None:
    """Python would try again at exit, and complain."""
    if sys.stdout is sys.__stdout__:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
