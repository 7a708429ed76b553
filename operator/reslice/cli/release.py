"""`reslice release`."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import typer

from reslice.cli.daemons import fail
from reslice.cli.sources import Context, Format, Kubeconfig, Output, reading_input
from reslice.model.names import GATE
from reslice.model.text import counted, quoted

_SHOWN = 20
_RIGHTS = "list and patch pods; -n names one namespace"


@dataclass
class _Outcome:
    released: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    error: str | None = None


def _checked_namespace(name: str | None) -> str | None:
    # An empty one, from an unset shell variable, must not come to mean all.
    if name is not None and not re.fullmatch("[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name):
        raise typer.BadParameter(f"{quoted(name)} is not a namespace's name")
    return name


def command(
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace",
            "-n",
            envvar="RESLICE_NAMESPACE",
            callback=_checked_namespace,
            help="Default: all namespaces.",
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", envvar="RESLICE_DRY_RUN", help="Only list the pods.")
    ] = False,
    output: Output = Format.TEXT,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Remove reslice's scheduling gate from every pod that has it. Other gates stay."""
    import asyncio

    with reading_input():
        outcome = asyncio.run(_release_all(kubeconfig, context, namespace, dry_run))
    if output == Format.JSON:
        failed = [{"pod": pod, "message": text} for pod, text in outcome.failed.items()]
        print(json.dumps({"dryRun": dry_run, "released": outcome.released, "failed": failed}))
    else:
        _show(outcome, dry_run)
    if outcome.error:
        fail(outcome.error)
    if outcome.failed:
        pod, cause = next(iter(outcome.failed.items()))
        fail(f"cannot release {counted(len(outcome.failed), 'pod')}, such as {pod}: {cause}")


async def _release_all(
    kubeconfig: Path | None, context: str | None, namespace: str | None, dry_run: bool
) -> _Outcome:
    from reslice.cli.connection import connected, refusal
    from reslice.kube.api import Api, ApiError
    from reslice.webhook.release import gated_pods, key_of, release

    outcome = _Outcome()
    async with connected(kubeconfig, context) as connection:
        api = Api(connection)
        try:
            async for pod in gated_pods(api, namespace):
                try:
                    if dry_run or await release(api, pod):
                        outcome.released.append(key_of(pod))
                except ApiError as error:
                    if not error.status:
                        raise
                    outcome.failed[key_of(pod)] = str(error)
        except ApiError as error:
            outcome.error = refusal(error, connection.configuration.host, _RIGHTS)
    return outcome


def _show(outcome: _Outcome, dry_run: bool) -> None:
    from reslice.cli.screen import Screen

    screen = Screen()
    if outcome.released:
        verb = "Would release" if dry_run else "Released"
        screen.say(f"{verb} {counted(len(outcome.released), 'pod')}:")
        for pod in screen.first(outcome.released, _SHOWN):
            screen.say(pod, 2)
    elif not (outcome.failed or outcome.error):
        screen.say(f"No pod has the gate {GATE}.")
