"""`reslice geometries`."""

from pathlib import Path
from typing import Annotated

import typer

from reslice.cli.options import files_option


def command(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL", help="A family, NVML's name or the gpu.product label."),
    ] = None,
    files: Annotated[
        list[Path] | None,
        files_option("Validate a table, or a ConfigMap that holds one. - is standard input."),
    ] = None,
    configmap: Annotated[
        bool,
        typer.Option(
            "--configmap",
            envvar="RESLICE_CONFIGMAP",
            help="Print a ConfigMap with the models' complete tables and the files.",
        ),
    ] = False,
) -> None:
    """Show what GPUs can build, or validate a geometry table. By itself, list the families."""
    from reslice.cli.geometries import catalogue, tables

    found = {model: catalogue.find_family(model) for model in models or ()}
    texts = tables.read_tables(files or ())
    if configmap:
        tables.print_configmap(found.values(), texts)
    elif not found and not files:
        catalogue.show_families()
    else:
        for family in found.values():
            catalogue.show_family(family)
        if files:
            tables.show_validation(texts)
