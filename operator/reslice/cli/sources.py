"""What `plan` and `explain` share: their flags, and reading files or the live cluster."""

import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from reslice.cli.daemons import fail
from reslice.model.text import printable

if TYPE_CHECKING:
    from reslice.cli.inventory import Cluster


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


class AssumedMode(StrEnum):
    KEEP = "Keep"
    ENABLE = "Enable"
    AUTO = "Auto"


Files = Annotated[
    list[Path] | None,
    typer.Option(
        "--filename",
        "--file",
        "-f",
        envvar="RESLICE_FILENAME",
        metavar="PATH",
        help="Saved objects: a file, a folder, or - for standard input. May be repeated. "
        "Default: the live cluster.",
    ),
]
Output = Annotated[
    Format, typer.Option("--output", "-o", envvar="RESLICE_OUTPUT", help="JSON leaves nothing out.")
]
Mode = Annotated[
    AssumedMode,
    typer.Option(
        envvar="RESLICE_MIG_MODE",
        case_sensitive=False,
        help="The migMode to assume where no PartitionPolicy exists.",
    ),
]
OnlyNamespace = Annotated[
    str | None,
    typer.Option(
        "--namespace",
        "-n",
        envvar="RESLICE_NAMESPACE",
        help="List only this namespace's pods. All of them still count.",
    ),
]
Kubeconfig = Annotated[
    Path | None, typer.Option(envvar="RESLICE_KUBECONFIG", help="As for kubectl.")
]
Context = Annotated[str | None, typer.Option(envvar="RESLICE_CONTEXT", help="As for kubectl.")]


@contextmanager
def reading_input() -> Iterator[None]:
    """Bad input ends the command with status 2."""
    from reslice.cli.parsers import InputError
    from reslice.planning.collector import collector_paused

    try:
        with collector_paused():
            yield
            gc.freeze()  # Or the next collection would walk all that was read.
    except InputError as error:
        fail(printable(str(error), 1000), 2)


def load(
    files: Sequence[Path] | None,
    kubeconfig: Path | None,
    context: str | None,
    mode: AssumedMode,
    pod_name: str | None = None,
) -> "Cluster":
    from reslice.cli.files import files_in, name_of, objects_in, opened
    from reslice.cli.inventory import Inventory
    from reslice.model.policies import MigMode

    inventory = Inventory()
    if not files:
        import asyncio

        from reslice.cli.connection import ClusterError
        from reslice.cli.live import read_cluster

        try:
            asyncio.run(read_cluster(inventory, kubeconfig, context, pod_name))
        except ClusterError as error:
            fail(error)
        return inventory.cluster(MigMode(mode), time.time())
    for path in files_in(files):
        with opened(path) as text:
            source = name_of(path)
            for raw in objects_in(text):
                inventory.add(raw, source)
    return inventory.cluster(MigMode(mode))
