"""`reslice plan` on a large cluster that is saved as JSON: time and memory."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.clusters import big_cluster

STAMP = "2025-01-01T00:00:00Z"
CONDITIONS = ("PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady")
TOKEN = {"mountPath": "/var/run/secrets/kubernetes.io/serviceaccount", "name": "token"}
LOAD = "import json, sys; json.load(open(sys.argv[1], 'rb'))"


def fattened(pod):
    """Add what a controller, the API server and the kubelet put on a real pod."""
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
    name = metadata["name"]
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": name, "controller": True}
    container = {
        "image": "registry.example.com/team/trainer:2025.01.1",
        "command": ["python", "-m", "trainer", f"--run={name}"],
        "env": [{"name": f"SETTING_{n}", "value": f"{name}-{n}"} for n in range(8)],
        "terminationMessagePath": "/dev/termination-log",
        "volumeMounts": [TOKEN],
    }
    evictions = [
        {"key": f"node.kubernetes.io/{key}", "operator": "Exists", "effect": "NoExecute"}
        for key in ("not-ready", "unreachable")
    ]
    sources = [
        {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
        {"configMap": {"items": [{"key": "ca.crt", "path": "ca.crt"}], "name": "kube-root-ca.crt"}},
    ]
    if spec.get("nodeName"):
        running = {
            "name": "main",
            "containerID": f"containerd://{name:0>64}",
            "imageID": f"{container['image']}@sha256:{0:064}",
            "state": {"running": {"startedAt": STAMP}},
            "volumeMounts": [TOKEN],
        }
        met = [{"type": c, "status": "True", "lastTransitionTime": STAMP} for c in CONDITIONS]
        status = status | {"conditions": met, "containerStatuses": [running]}
    labels = {"batch.kubernetes.io/job-name": name, **metadata.get("labels", {})}
    return pod | {
        "metadata": metadata | {"labels": labels, "ownerReferences": [owner]},
        "spec": spec
        | {
            "containers": [container | own for own in spec["containers"]],
            "tolerations": [*spec.get("tolerations", ()), *evictions],
            "volumes": [{"name": "token", "projected": {"sources": sources}}],
        },
        "status": status,
    }


def save(path, nodes, fat):
    """A fat file is also indented as kubectl indents it."""
    with path.open("w") as out:
        out.write('{"apiVersion": "v1", "items": [\n')
        for number, raw in enumerate(big_cluster(nodes, 2 * nodes, 1)):
            if fat:
                whole = fattened(raw) if raw["kind"] == "Pod" else raw
                text = textwrap.indent(json.dumps(whole, indent=4), " " * 8)
            else:
                text = json.dumps(raw)
            out.write(",\n" * bool(number) + text)
        out.write('], "kind": "List"}\n')


def measure(*arguments):
    """The CPU seconds and peak MiB of one Python process."""
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    nodes = parser.parse_args().nodes
    print("| Pods | File | `json.load` | Target | `reslice plan -o json` | Peak memory |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "cluster.json"
        for fat in (False, True):
            # A child's peak memory starts at its parent's, so the parent must stay small.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(save, path, nodes, fat).result()
            load, _ = measure("-c", LOAD, path)
            seconds, mib = measure("-m", "reslice", "plan", "-f", path, "-o", "json")
            print(
                f"| {'as kubectl saves them' if fat else 'lean'} | {path.stat().st_size >> 20} MiB "
                f"| {load:.1f} s | {3 + 4 * load:.1f} s | {seconds:.1f} s | {mib:.0f} MiB |"
            )


if __name__ == "__main__":
    main()
