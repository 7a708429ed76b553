"""The program that kubectl asks for a plugin's completions."""

import os
import shlex
import sys

from reslice.cli.main import COMPLETION_VARIABLE, app


def for_kubectl() -> None:
    """kubectl passes the words after `reslice`, and reads one candidate from each line."""
    words = ["reslice", *(sys.argv[1:] or [""])]
    os.environ[COMPLETION_VARIABLE] = "complete_bash"
    os.environ |= {"COMP_WORDS": shlex.join(words), "COMP_CWORD": str(len(words) - 1)}
    app(prog_name="reslice")
