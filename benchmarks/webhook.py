"""The webhook's answers over TLS, with 5,000 nodes in a real API server. No kubelet runs.

Every request has a size of its own, so that no answer comes from a cache.
"""

import argparse
import base64
import json
import os
import ssl
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPSConnection
from random import Random

from benchmarks.clusters import POLICY, create, node_with_pods, random_layout
from benchmarks.meters import cpu_seconds, peak_mib
from reslice.model.families import families
from reslice.model.hardware import Gpu, encode_hardware
from reslice.model.layouts import WHOLE
from reslice.sandbox import deployment
from reslice.sandbox.binaries import kubernetes_binaries
from reslice.sandbox.controlplane import HOST, control_plane, reserve_port
from reslice.sandbox.observer import pod_with
from reslice.webhook.tls import CONFIGURATION, CONFIGURATIONS

POOLS = "abcd"
CHANGES_PER_SECOND = 20
FEATURES = {f"feature.node.kubernetes.io/cpu-cpuid.F{number}": "true" for number in range(80)}
SHARING = {
    "apiVersion": "reslice.dev/v1alpha1",
    "kind": "SharingPolicy",
    "metadata": {"name": "shared"},
    "spec": {"nodeSelector": {"matchLabels": {"pool": "d"}}, "replicas": 10},
}


def node(number, random):
    """Pool a has busy H100s, b every known model in MIG mode, and c and d the same with MIG off."""
    name, pool = f"node-{number:05}", POOLS[number % 4]
    if pool == "a":
        layouts = [random_layout(random, 8) for _ in range(8)]
    else:
        layouts = [() if pool == "b" else (WHOLE,)] * 8
    raw = node_with_pods(name, [dict.fromkeys(layout, True) for layout in layouts], pool)[0]
    raw["metadata"]["labels"] |= FEATURES
    if pool != "a":
        family = random.choice([f for f in families() if f.memory_mib])
        model, memory = family.models[0], family.memory_mib
        gpus = tuple(Gpu(i, f"GPU-{name}-{i}", model, memory, family.grid) for i in range(8))
        notes = raw["metadata"]["annotations"]
        notes["reslice.dev/hardware"] = encode_hardware(gpus)
        del notes["reslice.dev/status-seal"]
    return raw


def pod(number, random):
    """A fifth are plain, and a tenth too large. Half name no pool, and so may use every node."""
    limits = random.choices(
        [
            {"reslice.dev/gpu-memory": f"{1000 + 7 * number}Mi"},
            {"volcano.sh/vgpu-memory": str(1001 + 7 * number), "volcano.sh/vgpu-number": "2"},
            {"nvidia.com/mig-1g.10gb": "1"},
            {"reslice.dev/gpu-memory": f"{400_000 + number}Mi"},
        ],
        [4, 3, 2, 1],
    )[0]
    body = pod_with(f"job-{number}", limits | {"cpu": "2", "memory": "8Gi"})
    (container,) = body["spec"]["containers"]
    container["resources"]["requests"] = container["resources"]["limits"]
    container["env"] = [{"name": f"SETTING_{n}", "value": "x" * 40} for n in range(30)]
    if random.random() < 0.5:
        body["spec"]["nodeSelector"] = {"pool": random.choice(POOLS)}
    return body


def review(body):
    request = {
        "uid": "benchmark",
        "resource": {"group": "", "version": "v1", "resource": "pods"},
        "operation": "CREATE",
        "userInfo": {},
        "object": body,
    }
    return json.dumps({"request": request}).encode()


@contextmanager
def changing_nodes(client, count):
    """As agents report new layouts."""
    done, random = threading.Event(), Random(1)

    def change():
        while not done.wait(1 / CHANGES_PER_SECOND):
            fresh = node(4 * random.randrange(count // 4), random)["metadata"]
            patch = {"metadata": {"annotations": fresh["annotations"]}}
            client.patch(f"/api/v1/nodes/{fresh['name']}", patch)

    with ThreadPoolExecutor(1) as pool:
        changing = pool.submit(change)
        try:
            yield
        finally:
            done.set()
        changing.result()


def measure(connection, pid, numbers):
    random, times, gated, refused = Random(numbers.start), [], 0, 0
    before = cpu_seconds(pid)
    for request in [review(pod(number, random)) for number in numbers]:
        started = time.perf_counter()
        connection.request("POST", "/pods", request)
        answer = connection.getresponse().read()
        times.append(1000 * (time.perf_counter() - started))
        response = json.loads(answer)["response"]
        gated += b"schedulingGates" in base64.b64decode(response.get("patch", ""))
        refused += not response["allowed"]
    assert gated + refused == len(numbers), "some pods passed unchanged"
    cpu = 1000 * (cpu_seconds(pid) - before) / len(numbers)
    cuts = statistics.quantiles(times, n=100)
    return (
        f"p50 {cuts[49]:.1f} ms, p99 {cuts[98]:.1f} ms, worst {max(times):.0f} ms; "
        f"{cpu:.1f} ms of CPU each; {gated} gated, {refused} refused"
    )


def main(nodes, requests):
    with ExitStack() as stack:
        plane = stack.enter_context(control_plane(kubernetes_binaries()))
        plane.scheduler.stop()
        deployment.install(plane)
        random, address = Random(0), f"{HOST}:{reserve_port(stack)}"
        for number in range(nodes):
            create(plane.client, node(number, random))
        ordered = {"metadata": {"name": "default"}, "spec": {"ordered": True}}
        plane.client.apply([POLICY | ordered, SHARING])
        deployment.install_webhook(plane, address)
        process = stack.enter_context(deployment.webhook(plane, address, ["--stale-after=1h"]))
        process.wait_until(lambda: deployment.webhook_answers(plane), "the webhook", 300)
        print(f"{nodes} nodes, ready after {cpu_seconds(process.pid):.1f} s of CPU")
        entry, _ = plane.client.get(f"{CONFIGURATIONS}/{CONFIGURATION}")["webhooks"]
        bundle = base64.b64decode(entry["clientConfig"]["caBundle"]).decode()
        tls = ssl.create_default_context(cadata=bundle)
        connection = stack.enter_context(closing(HTTPSConnection(address, context=tls)))
        print("quiet:", measure(connection, process.pid, range(requests)))
        with changing_nodes(plane.client, nodes):
            busy = measure(connection, process.pid, range(requests, 2 * requests))
        print(f"up to {CHANGES_PER_SECOND} node changes a second:", busy)
        print(f"peak memory {peak_mib(process.pid):.0f} MiB; load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--requests", type=int, default=2000)
    main(**vars(parser.parse_args()))
