"""Large seeded clusters of H100 nodes, as the objects that the API server would return."""

from collections import Counter
from datetime import UTC, datetime
from random import Random

from reslice.model.annotations import Management, Spec, Status, encode_spec, encode_status
from reslice.model.families import family_of
from reslice.model.hardware import Gpu
from reslice.model.nodes import parse_node
from reslice.model.pods import parse_pod
from reslice.model.policies import parse_policy
from reslice.model.profiles import resource_of
from reslice.planning.snapshot import Snapshot

MODEL = "NVIDIA H100 80GB HBM3"
GRID = family_of(MODEL).grid
NOW = 1_800_000_000
MIX = {"1g.10gb": 40, "1g.20gb": 12, "2g.20gb": 22, "3g.40gb": 14, "4g.40gb": 7, "7g.80gb": 5}
POLICY = {
    "apiVersion": "reslice.dev/v1alpha1",
    "kind": "PartitionPolicy",
    "metadata": {"name": "default", "creationTimestamp": "2027-01-01T00:00:00Z"},
    "spec": {},
}


def draw_profile(random):
    return random.choices(list(MIX), MIX.values())[0]


def random_layout(random, slots):
    """Instances at random placements, until they cover `slots` or nothing more fits."""
    layout = frozenset()
    for _ in range(12):
        if GRID.occupied(layout).bit_count() >= slots:
            break
        instance = random.choice(GRID.placements(draw_profile(random)))
        if instance not in layout and not GRID.flaw(layout | {instance}):
            layout |= {instance}
    return layout


def pod(name, profile, count=1, *, age=60, node=None, cpu="1", namespace="default", **spec):
    created = datetime.fromtimestamp(NOW - age, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    resources = {
        "limits": {resource_of(profile): str(count)},
        "requests": {resource_of(profile): str(count), "cpu": cpu, "memory": "4Gi"},
    }
    refused = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "namespace": namespace,
            "uid": f"uid-{name}",
            "creationTimestamp": created,
            "labels": {"job-name": name},
        },
        "spec": {
            "containers": [{"name": "main", "image": "trainer", "resources": resources}],
            **({"nodeName": node} if node else {}),
            **spec,
        },
        "status": {"phase": "Running", "startTime": created}
        if node
        else {"phase": "Pending", "conditions": [refused]},
    }


def node_with_pods(name, gpus, pool="a"):
    """`gpus` maps each instance of each GPU to whether a pod holds it."""
    states = {
        g: {i: "used" if busy else "free" for i, busy in gpu.items()} for g, gpu in enumerate(gpus)
    }
    held = {
        g: {i: f"{name}-{g}-{i.start}" for i, busy in gpu.items() if busy}
        for g, gpu in enumerate(gpus)
    }
    status = Status(
        plan="1-1",
        gpus=tuple(Gpu(g, f"GPU-{name}-{g}", MODEL, 81559, GRID) for g in states),
        states=states,
        holders={g: {i: f"default/{pod}" for i, pod in pods.items()} for g, pods in held.items()},
    )
    layouts = {g: frozenset(gpu) for g, gpu in enumerate(gpus)}
    spec = Spec("1-1", layouts, Management(name="default", mig_mode="Keep"))
    counts = Counter(instance.resource for gpu in gpus for instance in gpu)
    room = {
        "cpu": "224",
        "memory": "2048Gi",
        "pods": "110",
        **{r: str(n) for r, n in counts.items()},
    }
    node = {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": name,
            "uid": f"uid-{name}",
            "labels": {"kubernetes.io/hostname": name, "pool": pool},
            "annotations": encode_status(status) | encode_spec(spec),
        },
        "status": {
            "capacity": room,
            "allocatable": room,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }
    pods = [pod(p, i.profile, age=7200, node=name) for gpu in held.values() for i, p in gpu.items()]
    return [node, *pods]


def big_cluster(nodes, waiting, seed=0, *, full=False):
    """Nodes of eight GPUs, about half in use, with some idle slices. Or `full`, so most pods wait.

    The waiting pods differ in profile, CPU, namespace, pool and priority; 3% want two slices.
    """
    random, objects = Random(seed), [POLICY]
    for number in range(nodes):
        layouts = (random_layout(random, 8 if full else random.randint(0, 8)) for _ in range(8))
        gpus = [{i: full or random.random() < 0.85 for i in sorted(one)} for one in layouts]
        objects += node_with_pods(f"node-{number:05}", gpus, pool="abcd"[number % 4])
    for number in range(waiting):
        objects.append(
            pod(
                f"waiting-{number}",
                random.choice(["3g.40gb", "4g.40gb", "7g.80gb"]) if full else draw_profile(random),
                2 if random.random() < 0.03 else 1,
                age=random.randint(5, 900),
                cpu=random.choice(["500m", "1", "2", "4"]),
                namespace=f"team-{random.randrange(5)}",
                priority=random.choice([0, 0, 0, 100]),
                nodeSelector={"pool": random.choice("abcd")} if random.random() < 0.25 else {},
            )
        )
    return objects


def snapshot_of(objects):
    def parsed(kind, parse):
        return tuple(parse(raw) for raw in objects if raw["kind"] == kind)

    policies = parsed("PartitionPolicy", parse_policy)
    return Snapshot(NOW, parsed("Node", parse_node), parsed("Pod", parse_pod), policies)


def create(client, body):
    """Post a node or pod of these clusters, less what only the API server may set."""
    metadata = {k: v for k, v in body["metadata"].items() if k not in ("uid", "creationTimestamp")}
    path = f"namespaces/{metadata['namespace']}/pods" if body["kind"] == "Pod" else "nodes"
    spec = {key: value for key, value in body.get("spec", {}).items() if key != "priority"}
    client.post(f"/api/v1/{path}", body | {"metadata": metadata, "spec": spec})
