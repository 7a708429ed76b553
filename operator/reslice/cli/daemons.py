"""What the commands of the planner, the agent and the webhook share."""

import re
from collections.abc import Coroutine
from typing import Annotated, Any

import typer

from reslice.cli.errors import fail
from reslice.cli.logs import LogFormat, set_up_logging


def checked_address(address: str | None) -> str | None:
    if address and not (
        re.fullmatch(r".*:\d{1,5}", address) and int(address.split(":")[-1]) < 2**16
    ):
        raise typer.BadParameter("expected HOST:PORT, such as 127.0.0.1:8080, or :8080")
    return address or None


def _address(name: str, path: str) -> Any:
    return typer.Option(
        envvar=f"RESLICE_{name}_ADDRESS",
        metavar="HOST:PORT",
        callback=checked_address,
        help=f"Serve {path} here; with no HOST, on every IPv4 and IPv6 address. By default no port "
        "is opened.",
    )


ProbeAddress = Annotated[str | None, _address("PROBE", "/healthz")]
MetricsAddress = Annotated[str | None, _address("METRICS", "/metrics")]


def run_daemon(
    main: Coroutine[Any, Any, None], log_format: LogFormat = LogFormat.TEXT, **log_fields: str
) -> None:
    import asyncio

    from reslice.kube.kubeconfig import NoCredentialsError

    set_up_logging(log_format, **log_fields)
    try:
        asyncio.run(main)
    except NoCredentialsError as error:
        fail(error, 2)
    except OSError as error:
        fail(error)
