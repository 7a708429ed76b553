"""The reslice command, except that a GPU keeps a new MIG mode for seconds instead of minutes.

A run would otherwise see few switches, and spend its time waiting for them.
"""

from unittest.mock import patch

from reslice.cli.main import app

SETTLING_SECONDS = 8

if __name__ == "__main__":
    with patch("reslice.planning.nodes.modes.SETTLING_SECONDS", SETTLING_SECONDS):
        app(prog_name="reslice")
