"""`reslice status` against an API server: a stand-in that has a pod proxy, and a real one."""

import json
import os
import pty
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from reslice.cli.status import agents
from reslice.sandbox import deployment
from reslice.sandbox.controlplane import control_plane
from reslice.sandbox.observer import slice_pod
from tests.cli.inputs.test_live import PODS, account
from tests.cli.saved import as_json, run
from tests.cli.status.test_saved import SHARED, shared_node, sharers
from tests.support.builders import node

OUR_PODS = "/api/v1/namespaces/reslice-system/pods"
PROXY = f"{OUR_PODS}/agent-new:8082/proxy/metrics"
OF_B = f'{{namespace="lab",pod="b",container="main",resource="{SHARED}",gpu="0",uuid="u"}}'
METRICS = f"""\
reslice_container_gpu_memory_bytes{OF_B} {21 << 30}
reslice_container_gpu_memory_bytes{OF_B.replace('"b"', '"unshared"')} 1
reslice_container_gpu_memory_allowance_bytes{OF_B} {20 << 30}
reslice_container_gpu_utilization_ratio{OF_B} 0.25
"""


def agent(name, port="metrics"):
    container = {"ports": [{"name": port, "containerPort": 8082}]}
    return {"metadata": {"name": name}, "spec": {"nodeName": "n", "containers": [container]}}


class StandIn(BaseHTTPRequestHandler):
    """An answer is a list of objects, text, a status, or None for silence."""

    def do_GET(self):
        url = urlsplit(self.path)
        is_watch = "watch" in parse_qs(url.query)
        self.server.asked.append((url.path, is_watch))
        answer = self.server.watch if is_watch else self.server.answers.get(url.path, 404)
        if answer is None:
            self.server.closing.wait()
            return
        self.send_response(answer if isinstance(answer, int) else 200)
        self.end_headers()
        if isinstance(answer, list):
            for raw in answer:
                raw["metadata"]["resourceVersion"] = "1"
            answer = json.dumps({"metadata": {"resourceVersion": "1"}, "items": answer})
        self.wfile.write(str(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.asked, server.watch, server.closing = [], None, threading.Event()
        server.answers = {
            "/api/v1/nodes": [shared_node()],
            "/api/v1/pods": sharers(),
            OUR_PODS: [agent("agent-old"), agent("agent-new")],
            PROXY: METRICS,
        }
        cluster = {"server": f"http://127.0.0.1:{server.server_port}"}
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"token": "t"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        server.flag = f"--kubeconfig={tmp_path / 'kubeconfig'}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_usage_comes_from_the_agent_that_answers(server):
    usage = as_json("status", server.flag)["nodes"][0]["usage"]
    text = run("status", server.flag).stdout

    assert (usage["source"], len(usage["containers"])) == ("agent", 1)
    assert "Usage, as the agent measures it" in text
    assert f"lab/b main 0 {SHARED} 20480 MiB 21504 MiB OVER 25%" in " ".join(text.split())


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ({PROXY: 403}, "you may not get pods/proxy"),
        ({PROXY: 503}, "cannot reach the agent"),
        ({PROXY: None}, "no answer from the agent"),
        ({PROXY: "<html>"}, "metrics cannot be read"),
        ({PROXY: ""}, "has metered no container"),
        ({OUR_PODS: [agent("agent-new", "probe")]}, "no port named metrics"),
        ({OUR_PODS: []}, "no agent's pod"),
        ({OUR_PODS: 403}, "cannot list the agents"),
    ],
)
def test_otherwise_the_pods_give_allowances_and_the_cause_is_told(
    server, monkeypatch, answers, cause
):
    if None in answers.values():
        monkeypatch.setattr(agents, "SECONDS", 0.1)
    server.answers |= answers

    usage = as_json("status", server.flag)["nodes"][0]["usage"]

    assert (usage["source"], len(usage["containers"])) == ("pods", 2)
    assert cause in usage["cause"]


def test_no_agent_is_asked_unless_usage_is_wanted(server):
    as_json("status", server.flag, "--no-usage")

    assert (OUR_PODS, False) not in server.asked


def test_a_watch_that_is_forbidden_does_not_turn_into_polling(server):
    server.watch = 403

    done = run("status", "--watch", server.flag)

    assert done.exit_code == 1
    assert server.asked.count(("/api/v1/pods", False)) <= 1


@contextmanager
def watching(*flags, stdout=subprocess.PIPE):
    """Ends as with Ctrl-C."""
    process = subprocess.Popen(
        [sys.executable, "-m", "reslice", "status", "--watch", *flags],
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONUNBUFFERED": "", "TERM": "xterm", "LINES": "24"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        yield process.stdout
    finally:
        process.send_signal(signal.SIGINT)
        _, said = process.communicate()
    assert (process.returncode, said) == (130, "")


def test_in_a_pipe_a_watch_prints_plain_dated_frames(server):
    with watching(server.flag) as lines:
        first, second = lines.readline(), lines.readline()
        assert any("21504 MiB OVER" in line for line in lines)

    assert first.startswith("--- 20")
    assert second == "1 node with 1 GPU, 1 of 1 device in use, 0 pods waiting.\n"


def test_on_a_terminal_a_frame_replaces_the_one_before(server):
    ours, theirs = pty.openpty()
    shown = b""
    with watching(server.flag, stdout=theirs):
        while b"25%" not in shown:
            shown += os.read(ours, 4096)
        server.answers[PROXY] = METRICS.replace("0.25", "0.75")
        while b"75%" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)

    erase_line = b"\x1b[2K"
    assert shown.count(b"1 node with 1 GPU") == 2
    assert erase_line in shown.partition(b"25%")[2]


def pod_lists(plane):
    lines = plane.client.get("/metrics").splitlines()
    parts = "apiserver_request_total{", 'resource="pods"', 'scope="cluster"', 'verb="LIST"'
    return sum(int(line.split()[-1]) for line in lines if all(part in line for part in parts))


@pytest.mark.cluster
def test_a_watch_follows_a_real_cluster_and_lists_pods_once(binaries):
    with control_plane(binaries) as plane:
        deployment.install(plane)
        flag = f"--kubeconfig={plane.kubeconfig}"
        busy = node("n", "4g.40gb@0=ml/x")
        del busy["metadata"]["uid"]
        plane.client.post("/api/v1/nodes", busy)
        plane.client.patch("/api/v1/nodes/n", {"spec": {"taints": None}})
        before = pod_lists(plane)

        with watching(flag, "-o", "json") as lines:

            def until(waiting):
                frames = map(json.loads, lines)
                return next(f for f in frames if f["summary"]["waiting"] == waiting)

            until({})
            plane.client.post(PODS, slice_pod("big", {"7g.80gb": 1}))
            until({"NoManagedNode": 1})
            about = {"apiVersion": "reslice.dev/v1alpha1", "kind": "PartitionPolicy"}
            plane.client.apply([about | {"metadata": {"name": "all"}, "spec": {}}])
            watched = until({"Full": 1})
            assert pod_lists(plane) == before + 1
            assert as_json("status", flag) | {"now": ""} == watched | {"now": ""}
            plane.client.delete(f"{PODS}/big")
            until({})

        refused = run("status", "-w", "--kubeconfig", account(plane, "lister", "nodes", "pods"))
        assert refused.exit_code == 1
        assert "cannot watch resource" in refused.stderr
