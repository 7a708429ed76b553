"""The `reslice` command. Each command imports what it needs when it runs, so help is quick."""

import os
import re
import sys
from enum import StrEnum
from itertools import chain
from typing import Annotated, Any

import typer
from typer.completion import (  # type: ignore[attr-defined]
    completion_init,
    get_completion_script,
)
from typer.core import TyperGroup

from reslice.cli import (
    agent,
    demo,
    doctor,
    explain,
    geometries,
    importing,
    kueue,
    plan,
    planner,
    release,
    selftest,
    simulate,
    status,
    webhook,
)
from reslice.cli.errors import ClusterError, InputError, fail, warn

COMPLETION_VARIABLE = "_RESLICE_COMPLETE"
CLOSED_PIPE = 141
"""What a shell reports of a program that SIGPIPE has ended."""

_LEADING_FLAG = re.compile(r"(--kubeconfig|--context|--namespace|-n)(=.*|(?<=-n).+)?")
_DAEMONS = ("planner", "agent", "webhook")
"""They would otherwise run on another cluster than the one named."""


class Commands(TyperGroup):
    """Takes flags as kubectl does, and turns errors into a message and an exit status."""

    def main(self, *args: Any, **options: Any) -> Any:
        # Typer does this only together with flags of its own, which edit the user's profile.
        completion_init()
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


class Shell(StrEnum):
    BASH = "bash"
    ZSH = "zsh"
    FISH = "fish"
    POWERSHELL = "powershell"


def _completion(shell: Annotated[Shell, typer.Argument(help="The shell to complete in.")]) -> None:
    """Print a script for shell completion. In bash: source <(reslice completion bash)"""
    script = get_completion_script(
        prog_name="reslice", complete_var=COMPLETION_VARIABLE, shell=shell
    )
    typer.echo(script)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(version("reslice"))
        raise typer.Exit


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
app.command("kueue")(kueue.command)
app.command("simulate")(simulate.command)
app.command("release")(release.command)
app.command("completion")(_completion)
app.command("planner")(planner.command)
app.command("agent")(agent.command)
app.command("webhook")(webhook.command)


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Carve NVIDIA GPUs into the MIG slices that pending pods ask for."""
