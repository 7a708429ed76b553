"""How the planner, the agent and the webhook log: as text, or as JSON lines."""

import logging
from enum import StrEnum
from typing import Annotated

import typer

from reslice.model.text import printable


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


LogFormatOption = Annotated[
    LogFormat,
    typer.Option(
        envvar="RESLICE_LOG_FORMAT",
        help="json: one object a line, with fields such as pod, node, gpu and reason.",
    ),
]


class _TextFormatter(logging.Formatter):
    """Messages quote annotations and refusals, which must not forge a line or steer a terminal."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record), 2000)


def _without_hangups_traceback(record: logging.LogRecord) -> bool:
    """aiohttp takes a caller that hangs up, as a dying API server does, for a fault of ours."""
    if record.exc_info and isinstance(record.exc_info[1], ConnectionError):
        record.msg, record.args = f"{record.getMessage()}: {record.exc_info[1]}", ()
        record.exc_info = None
    return True


def set_up_logging(log_format: LogFormat, **fields: str) -> None:
    """A JSON line has these `fields`, and those that its call passes as `extra`."""
    handler = logging.StreamHandler()
    if log_format == LogFormat.JSON:
        from pythonjsonlogger.json import JsonFormatter

        names = {"levelname": "level", "name": "logger"}
        handler.setFormatter(
            JsonFormatter(
                "%(levelname)s %(name)s %(message)s",
                rename_fields=names,
                static_fields=fields,
                timestamp="time",
            )
        )
    else:
        handler.setFormatter(_TextFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(log_format == LogFormat.JSON)
    logging.getLogger("aiohttp.server").addFilter(_without_hangups_traceback)
    logging.getLogger("reslice").setLevel(logging.INFO)
