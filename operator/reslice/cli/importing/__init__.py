"""`reslice import`. `search` reads the configs, and `conversion` makes policies of them."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from reslice.cli.errors import warn
from reslice.cli.options import files_option, output_option


class Strategy(StrEnum):
    NONE = "none"
    SINGLE = "single"
    MIXED = "mixed"


class Form(StrEnum):
    YAML = "yaml"
    JSON = "json"
    TEXT = "text"


def command(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="FILE",
            help="A config, or a ConfigMap or Helm values that hold one. With saved Nodes among "
            "them, only the configs in use get policies. - is standard input.",
        ),
    ] = None,
    files: Annotated[list[Path] | None, files_option("As FILE.")] = None,
    config: Annotated[
        list[str] | None,
        typer.Option(
            envvar="RESLICE_CONFIG",
            metavar="NAME",
            help="Import only this mig-parted config, and select only its nodes. May be repeated.",
        ),
    ] = None,
    default_config: Annotated[
        str | None,
        typer.Option(
            envvar="RESLICE_DEFAULT_CONFIG",
            metavar="NAME",
            help="The device plugin's config for nodes whose label names none.",
        ),
    ] = None,
    mig_strategy: Annotated[
        Strategy | None,
        typer.Option(
            envvar="RESLICE_MIG_STRATEGY",
            help="The device plugin's, on all nodes. Default: as in the Helm values, or else as "
            "each node's label nvidia.com/mig.strategy says.",
        ),
    ] = None,
    keep_ready: Annotated[
        bool,
        typer.Option(
            "--keep-ready",
            envvar="RESLICE_KEEP_READY",
            help="Keep idle slices of each mig-parted layout ready, as far as they fit.",
        ),
    ] = False,
    any_layout: Annotated[
        bool,
        typer.Option(
            "--any-layout",
            envvar="RESLICE_ANY_LAYOUT",
            help="Print no ConfigMap, so that GPUs may take any layout that they can build.",
        ),
    ] = False,
    output: Annotated[Form, output_option("Text is YAML.")] = Form.YAML,
) -> None:
    """Turn nos, mig-parted or device plugin configs into policies.

    It prints them, and changes nothing. What cannot be carried over is named on standard error.
    """
    from reslice.cli.importing.conversion import Options, convert
    from reslice.cli.importing.search import Findings
    from reslice.cli.inputs.files import files_in, name_of, opened
    from reslice.cli.rendering.objects import as_json, as_yaml

    if not (paths or files):
        raise typer.BadParameter("name a file, or - for standard input", param_hint="FILE")
    options = Options(tuple(config or ()), default_config, mig_strategy, keep_ready, any_layout)
    findings = Findings()
    for path in files_in([*(paths or ()), *(files or ())]):
        with opened(path) as stream:
            findings.read(stream.read(), name_of(path))
    objects, notes = convert(findings, options)
    typer.echo(as_json(objects) if output == Form.JSON else as_yaml(objects), nl=False)
    for note in notes:
        warn(note)
