"""What the manual shows of the demo, and what it has its reader type there."""

import os
import re
import signal
import subprocess
import sys
from itertools import takewhile

import pytest

from tests.docs.manual import ROOT, documented, pattern_of

pytestmark = pytest.mark.cluster

GUIDE, STEP = "docs/getting-started.md", "1. Watch"


def test_the_pictures_are_the_demos_and_the_commands_work_there(binaries, tmp_path):
    (fifth,), (second,) = documented("README.md", language=""), documented(GUIDE, STEP, "")
    command = [sys.executable, "-m", "reslice", "demo", f"--binaries={binaries}", "--keep"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            story = "".join(takewhile(lambda line: "kubectl apply" not in line, demo.stdout))
            exports = re.findall(r"^export .*", story, re.M)
            assert len(exports) == 2, story
            said = subprocess.check_output(
                ["/bin/sh", "-ec", "\n".join([*exports, *documented(GUIDE, STEP)])],
                env=os.environ | {"PATH": f"{sys.prefix}/bin", "HOME": str(tmp_path)},
                cwd=ROOT,
                text=True,
            )
        finally:
            demo.send_signal(signal.SIGINT)
            demo.communicate()

    assert re.search(pattern_of(second), story), story
    assert re.search(pattern_of(fifth), story), story
    assert "small-job" in said
    assert "default/typo: Waiting, UnknownProfile" in said
