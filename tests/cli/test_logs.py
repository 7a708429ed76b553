import json
import subprocess
import sys
from datetime import datetime

HOSTILE = '\x1b[2J\x9b\u2028\n{"level": "forged"}'
PROGRAM = f"""
import logging, warnings
from reslice.cli.logs import LogFormat, set_up_logging

set_up_logging(LogFormat.JSON, node="n1")
log = logging.getLogger("reslice.test")
log.info("said %s", {HOSTILE!r}, extra=dict(gpu=0, reason="Created"))
log.error("failed", exc_info=ValueError("two\\nlines"))
warnings.warn("of a library")
"""


def test_every_json_line_is_one_object_with_its_fields_and_the_text_as_it_was():
    output = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True).stderr
    assert all(line.isprintable() for line in output.split("\n"))
    said, failed, warned = map(json.loads, output.splitlines())
    assert datetime.fromisoformat(said.pop("time")).tzinfo
    assert said == {
        "level": "INFO",
        "logger": "reslice.test",
        "message": f"said {HOSTILE}",
        "node": "n1",
        "gpu": 0,
        "reason": "Created",
    }
    assert failed["exc_info"] == "ValueError: two\nlines"
    assert "of a library" in warned["message"]


def test_a_caller_that_hangs_up_costs_one_line_and_a_fault_keeps_its_traceback():
    program = """
import logging
from reslice.cli.logs import LogFormat, set_up_logging

set_up_logging(LogFormat.TEXT)
for error in (ConnectionResetError("Connection lost"), KeyError("bug")):
    logging.getLogger("aiohttp.server").error("Error handling %s", "it", exc_info=error)
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    hangup, fault, traceback = output.splitlines()
    assert hangup.endswith("Error handling it: Connection lost")
    assert (fault.endswith("Error handling it"), traceback) == (True, "KeyError: 'bug'")
