"""`reslice kueue`."""

from typing import Annotated

import typer

from reslice.cli.options import Context, Files, Kubeconfig


def command(
    resource: Annotated[
        str,
        typer.Option(
            envvar="RESLICE_RESOURCE", metavar="NAME", help="What the quotas are to be given in."
        ),
    ] = "example.com/gpu-memory",
    files: Files = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Print Kueue settings that count GPU requests as memory."""
    from reslice.cli.inputs.cluster import load
    from reslice.cli.transformations import configuration

    print(configuration(load(files, kubeconfig, context, "Keep").snapshot, resource), end="")
