"""The flags that several commands share."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from reslice.model.names import SCHEDULER_NAMES
from reslice.model.text import quoted

USUAL_SCHEDULER_NAMES = ",".join(SCHEDULER_NAMES)


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


class AssumedMode(StrEnum):
    KEEP = "Keep"
    ENABLE = "Enable"
    AUTO = "Auto"


def files_option(text: str) -> Any:
    names = "--filename", "--file", "-f"
    return typer.Option(*names, envvar="RESLICE_FILENAME", metavar="PATH", help=text)


def namespace_option(text: str) -> Any:
    return typer.Option(
        "--namespace", "-n", envvar="RESLICE_NAMESPACE", callback=_checked_namespace, help=text
    )


def output_option(text: str) -> Any:
    return typer.Option("--output", "-o", envvar="RESLICE_OUTPUT", help=text)


def mig_mode_option(text: str) -> Any:
    return typer.Option(envvar="RESLICE_MIG_MODE", case_sensitive=False, help=text)


def _checked_namespace(name: str | None) -> str | None:
    # An empty one, from an unset shell variable, must not come to mean all.
    if name is not None and not re.fullmatch("[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name):
        raise typer.BadParameter(f"{quoted(name)} is not a namespace's name")
    return name


Files = Annotated[
    list[Path] | None,
    files_option(
        "Saved objects: a file, a folder, or - for standard input. May be repeated. "
        "Default: the live cluster."
    ),
]
OnlyNamespace = Annotated[
    str | None, namespace_option("List only this namespace's pods. All of them still count.")
]
Output = Annotated[Format, output_option("JSON leaves nothing out.")]
Mode = Annotated[
    AssumedMode, mig_mode_option("The migMode to assume where no PartitionPolicy exists.")
]
Kubeconfig = Annotated[
    Path | None, typer.Option(envvar="RESLICE_KUBECONFIG", help="As for kubectl.")
]
Context = Annotated[str | None, typer.Option(envvar="RESLICE_CONTEXT", help="As for kubectl.")]
SchedulerNames = Annotated[
    str,
    typer.Option(
        envvar="RESLICE_SCHEDULER_NAMES",
        metavar="NAME,...",
        help="The profiles of kube-scheduler, whose pods count as those of default-scheduler. "
        "Give planner and webhook the same.",
    ),
]


def scheduler_names_in(text: str) -> frozenset[str]:
    names = frozenset(filter(None, map(str.strip, text.split(","))))
    for name in sorted(names):
        if re.search(r"[\s;]", name):
            message = f"{quoted(name)} is no scheduler's name; separate names by commas"
            raise typer.BadParameter(message, param_hint="--scheduler-names")
    return names


class BackendName(StrEnum):
    """How devices are handed to the kubelet."""

    DEVICE_PLUGIN = "device-plugin"
    DRA = "dra"
