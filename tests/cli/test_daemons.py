import subprocess
import sys

PROGRAM = """
import logging
from reslice.cli.daemons import run_daemon

async def main():
    logging.getLogger("reslice").info("said %s", "\\x1b[2J\\nINFO forged")
    raise OSError("\\x1b[2J failed")

run_daemon(main())
"""


def test_quoted_text_can_neither_forge_a_log_line_nor_steer_a_terminal():
    output = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True).stderr
    logged, failed = output.splitlines()[:2]
    assert ("forged" in logged, "failed" in failed) == (True, True)
    assert (logged + failed).isprintable()
