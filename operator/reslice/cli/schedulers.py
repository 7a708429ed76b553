"""The option by which planner and webhook know kube-scheduler's pods."""

import re
from typing import Annotated

import typer

from reslice.model.names import SCHEDULER_NAMES
from reslice.model.text import quoted

USUAL_NAMES = ",".join(SCHEDULER_NAMES)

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
