import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from reslice.sandbox.binaries import SandboxError
from reslice.sandbox.processes import Process, wait_until
from tests.support.forking import Forked

FAMILY = "sleep 1000 & echo $$ $!; wait"
PARENT = f"""
import pathlib, signal, sys
from reslice.sandbox.processes import Process
signal.signal(signal.SIGINT, signal.default_int_handler)
Process(["sh", "-c", "{FAMILY}"], pathlib.Path(sys.argv[1]))
sys.stdin.read()
"""


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def family(log):
    pids = wait_until(lambda: log.read_text().split(), "the child to report")
    assert list(map(alive, pids)) == [True, True]
    return pids


def await_end(pids):
    wait_until(lambda: not any(map(alive, pids)), "the child and its own child to end")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "child.log"


@pytest.mark.parametrize("end", [None, signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_descendant_outlives_the_parent_however_it_ends(log, end):
    argv = [sys.executable, "-c", PARENT, log]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, start_new_session=True) as parent:
        pids = family(log)
        if end:
            os.killpg(parent.pid, end)  # The whole group, as a terminal or a CI runner does it.
            parent.wait()
    await_end(pids)


def test_a_child_has_its_own_session_and_stop_ends_its_descendants(log):
    with Process(["sh", "-c", FAMILY], log) as process:
        pids = family(log)
        assert os.getsid(process.pid) == process.pid == int(pids[0])
    assert process.returncode == -signal.SIGKILL
    await_end(pids)


def test_a_child_outlives_the_thread_that_started_it(log):
    argv = ["sh", "-c", "trap 'exit 7' TERM; echo up; sleep 1000 & wait"]
    with ThreadPoolExecutor() as pool:
        process = pool.submit(Process, argv, log).result()
    process.wait_until(log.read_text, "the trap to be set")
    assert process.stop(grace=60) == 7


def test_a_child_that_ignores_sigterm_is_killed_after_its_grace(log):
    process = Process(["sh", "-c", "trap '' TERM; echo up; sleep 1000"], log)
    process.wait_until(log.read_text, "the trap to be set")
    assert process.stop(grace=0.05) == -signal.SIGKILL


def test_the_environment_is_added_to_but_never_leads_to_a_surrounding_cluster(log, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "cluster.invalid")
    monkeypatch.setenv("OURS", "ours")
    script = 'echo "$OURS $ADDED ${KUBERNETES_SERVICE_HOST-unset}"'
    with Process(["sh", "-c", script], log, {"ADDED": "added"}):
        assert wait_until(log.read_text, "its output") == "ours added unset\n"


def test_a_forked_child_looks_for_the_cluster_that_it_is_given(log, tmp_path):
    argv = [sys.executable, "-m", "reslice", "plan"]
    (tmp_path / "kubeconfig").write_text("{given")
    with Forked(argv, log, {"KUBECONFIG": str(tmp_path / "kubeconfig")}) as process:
        assert wait_until(lambda: process.returncode, "it to give up") == 2
    assert str(tmp_path / "kubeconfig") in log.read_text()


def test_stopping_a_forked_child_ends_its_descendants(log):
    statement = f"import os; os.system('{FAMILY}')"
    with Forked([sys.executable, "-m", "timeit", statement], log) as process:
        pids = family(log)
    assert process.returncode == -signal.SIGKILL
    await_end(pids)


def test_waiting_on_a_child_that_died_shows_its_status_and_log(log):
    process = Process(["sh", "-c", "echo bad flag >&2; exit 3"], log)
    with pytest.raises(SandboxError, match=r"(?s)for a miracle.*status 3.*bad flag"):
        process.wait_until(lambda: False, "a miracle")


def test_a_wait_that_times_out_says_for_what_and_the_last_error(tmp_path):
    with pytest.raises(SandboxError, match=r"for the file.*No such file"):
        wait_until((tmp_path / "absent").read_text, "the file", timeout=0)


def test_a_bug_in_a_condition_is_not_waited_out():
    with pytest.raises(KeyError):
        wait_until(lambda: {}["absent"], "nothing")
