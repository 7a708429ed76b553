import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from reslice.model.data import data_folder
from reslice.sandbox.client import Client
from reslice.sandbox.deployment import objects_in
from reslice.sandbox.observer import Observer
from reslice.sandbox.processes import wait_until

pytestmark = pytest.mark.cluster


def processes_using(folder):
    found = []
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if f"TMPDIR={folder}".encode() in environment.read_bytes():
                found.append(environment.parent.name)
    return found


@contextmanager
def demo(binaries, *flags):
    """Checks afterwards that it left neither a process nor a file."""
    with TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "reslice", "demo", f"--binaries={binaries}", *flags]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=os.environ | {"TMPDIR": scratch}
        ) as process:
            try:
                yield process, scratch
            finally:
                process.kill()
        wait_until(lambda: not processes_using(scratch), "the demo's processes to end")
        assert list(Path(scratch).iterdir()) == []


def read_until(process, text):
    return next(line for line in process.stdout if text in line)


def test_the_demo_tells_its_story_and_exits_with_0(binaries):
    with demo(binaries) as (process, _):
        story = " ".join(process.communicate()[0].split())

    assert process.returncode == 0
    assert "train runs in 3g.40gb@4 on GPU 0 of hopper." in story
    assert re.search(r"finetune waits\. .* no geometry .* finetune runs in 7g\.80gb@0", story)
    assert "│ 2g.20gb │1g.10gb │ · │ 3g.40gb │ │ api │notebook│ │ train │" in story
    assert "speech asks for 12, and runs in that slice with 12288 MiB." in story


def test_through_dra_it_serves_the_same_pods_and_then_a_claim(binaries):
    with demo(binaries, "--backend=dra") as (process, _):
        story = " ".join(process.communicate()[0].split())

    assert process.returncode == 0
    assert "train runs in 3g.40gb@4 on GPU 0 of hopper." in story
    assert re.search(r"chat runs in 3g\.40gb@\d on GPU 1 of hopper", story)


def test_ctrl_c_in_the_middle_leaves_nothing_behind(binaries):
    with demo(binaries) as (process, scratch):
        read_until(process, "2. Pods ask")
        assert len(processes_using(scratch)) >= 7

        process.send_signal(signal.SIGINT)

        assert process.wait() == 130


def run_example(seen, example):
    """Wait until its pods run. Then remove them, and its SharingPolicy."""

    def names():
        return {pod["metadata"]["name"] for pod in seen.client.get(seen.pods_path)["items"]}

    before = names()
    objects = objects_in(example)
    seen.client.apply(objects)
    seen.await_running(*wait_until(lambda: names() - before, f"the pods of {example.name}"))
    for body in objects:
        if body["kind"] in ("Pod", "SharingPolicy"):
            seen.client.delete(seen.client.path_of(body))


def test_a_kept_cluster_runs_the_examples(binaries):
    examples = set(data_folder("examples").glob("*.yaml"))
    typo = data_folder("examples") / "pod-with-typo.yaml"
    with demo(binaries, "--keep") as (process, _):
        kubeconfig = read_until(process, "export KUBECONFIG=").strip().partition("=")[2]
        seen = Observer(Client(Path(kubeconfig)))

        for example in sorted(examples - {typo}):
            if "containers:" in example.read_text():
                run_example(seen, example)

        seen.client.apply(objects_in(typo))
        seen.await_event("typo", "UnknownProfile", "nvidia.com/mig-3g.40gb")
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0
