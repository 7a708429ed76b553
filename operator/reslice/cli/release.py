"""`reslice release`."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import typer

from reslice.cli.errors import fail
from reslice.cli.options import Context, Format, Kubeconfig, Output, namespace_option
from reslice.model.names import GATE
from reslice.model.text import counted

_SHOWN = 20
_RIGHTS = "list and patch pods; -n names one namespace"


@dataclass
class _Outcome:
    released: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    error: str | None = None


def command(
    namespace: Annotated[str | None, namespace_option("Default: all namespaces.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", envvar="RESLICE_DRY_RUN", help="Only list the pods.")
    ] = False,
    output: Output = Format.TEXT,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Remove reslice's scheduling gate from every pod that has it. Other gates stay."""
    import asyncio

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
    from reslice.cli.inputs.connection import connected, refusal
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
    from reslice.cli.rendering.screen import Screen

    screen = Screen()
    if outcome.released:
        verb = "Would release" if dry_run else "Released"
        screen.say(f"{verb} {counted(len(outcome.released), 'pod')}:")
        for pod in screen.first(outcome.released, _SHOWN):
            screen.say(pod, 2)
    elif not (outcome.failed or outcome.error):
        screen.say(f"No pod has the gate {GATE}.")
