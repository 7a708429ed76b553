"""Seeded clusters of many shapes, as the objects that `kubectl get -o json` would list.

`SHAPES[name](size, seed)` returns the objects. `size` counts nodes of eight GPUs. Unless a shape
says otherwise, twice as many pods wait, and the first of them is default/p0.
"""

import random
from datetime import UTC, datetime, timedelta

NOW = datetime(2026, 1, 2, tzinfo=UTC)
H100 = "NVIDIA-H100-80GB-HBM3"
# The same six shapes of slice under each model's names: (slots, legal starts).
GRID = [(1, range(7)), (2, (0, 2, 4, 6)), (2, (0, 2, 4)), (4, (0, 4)), (4, (0,)), (8, (0,))]
MODELS = {
    H100: ["1g.10gb", "1g.20gb", "2g.20gb", "3g.40gb", "4g.40gb", "7g.80gb"],
    "NVIDIA-A100-SXM4-80GB": ["1g.10gb", "1g.20gb", "2g.20gb", "3g.40gb", "4g.40gb", "7g.80gb"],
    "NVIDIA-A100-SXM4-40GB": ["1g.5gb", "1g.10gb", "2g.10gb", "3g.20gb", "4g.20gb", "7g.40gb"],
    "NVIDIA-H200": ["1g.18gb", "1g.35gb", "2g.35gb", "3g.71gb", "4g.71gb", "7g.141gb"],
    "NVIDIA-B200": ["1g.23gb", "1g.45gb", "2g.45gb", "3g.90gb", "4g.90gb", "7g.180gb"],
}
PROFILES = MODELS[H100]
HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
GIB = "example.com/gpu-gib"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
ABSURD = 5000
SHAPES = {}


def shape(function):
    SHAPES[function.__name__] = function
    return function


def ago(seconds):
    return (NOW - timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")


def mig(profile):
    return f"nvidia.com/mig-{profile}"


def policy(name="default", kind="PartitionPolicy", age=10**6, **spec):
    return {
        "apiVersion": "reslice.dev/v1alpha1",
        "kind": kind,
        "metadata": {"name": name, "creationTimestamp": ago(age)},
        "spec": spec,
    }


def pod(name, limits, namespace="default", on=None, age=0):
    refused = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "namespace": namespace,
            "uid": f"uid-{name}",
            "creationTimestamp": ago(age),
            "labels": {},
            "annotations": {},
        },
        "spec": {
            "containers": [
                {
                    "name": "main",
                    "image": "job",
                    "resources": {
                        "limits": {k: str(v) for k, v in limits.items()},
                        "requests": {"cpu": "100m"},
                    },
                }
            ],
            **({"nodeName": on} if on else {}),
        },
        "status": {"phase": "Running", "startTime": ago(age)}
        if on
        else {"phase": "Pending", "conditions": [refused]},
    }


def resources(p):
    return p["spec"]["containers"][0]["resources"]


class Cluster:
    """Nodes with their running pods, waiting pods, and a default policy.

    `fill` is "half" (a third of the GPUs are empty), "full" (no slice fits), "gaps" (only a 1g
    fits), "empty", or "whole" (MIG is off, and half of the GPUs are in use).
    """

    def __init__(self, size, seed, fill="half", models=(H100,), waiting=None):
        self.size, self.random = size, random.Random(seed)
        self.nodes, self.running, self.others = [], [], [policy()]
        rng = self.random
        for i in range(size):
            self._node(i, rng.choice(models), fill)
        self.waiting = [
            pod(
                f"p{i}",
                {mig(rng.choice(MODELS[rng.choice(models)])): 1},
                age=rng.randrange(7200) if i else 0,
            )
            for i in range(2 * size if waiting is None else waiting)
        ]

    def _layout(self, fill):
        """[(index of the profile, start)], all in use."""
        rng, taken, layout = self.random, 0, []
        if fill == "empty" or (fill == "half" and rng.random() < 1 / 3):
            return []
        drawn = rng.choices(range(6), (2, 1, 2, 3, 2, 2), k=1 if fill == "half" else 3)
        fillers = [] if fill == "half" else [3, 2, 1] + [0] * 7
        for kind in drawn + fillers:
            slots, starts = GRID[kind]
            if free := [s for s in starts if not taken & ((1 << slots) - 1) << s]:
                start = rng.choice(free)
                taken |= ((1 << slots) - 1) << start
                layout.append((kind, start))
        return layout[:-1] if fill == "gaps" and layout[-1][0] == 0 else layout

    def _node(self, i, model, fill):
        name, notes, room = f"n{i}", {}, {"cpu": "96", "memory": "1500Gi", "pods": "250"}
        for gpu in range(8):
            if fill == "whole":
                used = self.random.random() < 0.5
                items = [("whole", "nvidia.com/gpu", used)]
            else:
                items = [
                    (f"{MODELS[model][k]}@{s}", mig(MODELS[model][k]), True)
                    for k, s in self._layout(fill)
                ]
            notes[f"reslice.dev/status-gpu-{gpu}"] = ",".join(
                f"{item}={'used' if used else 'free'}" for item, _, used in items
            )
            holders = []
            for n, (item, resource, used) in enumerate(items):
                room[resource] = str(int(room.get(resource, 0)) + 1)
                if used:
                    self.running.append(
                        pod(
                            f"{name}-{gpu}-{n}",
                            {resource: 1},
                            on=name,
                            age=self.random.randrange(60, 20000),
                        )
                    )
                    holders.append(f"{item}=default/{name}-{gpu}-{n}")
            if holders:
                notes[f"reslice.dev/status-holders-{gpu}"] = ",".join(holders)
        labels = {
            HOST: name,
            ZONE: f"z{i % 5}",
            "rack": f"r{i // 16}",
            "pool": f"pool-{i // 10}",
            "nvidia.com/gpu.product": model,
            "nvidia.com/gpu.count": "8",
        }
        self.nodes.append(
            {
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": {"name": name, "labels": labels, "annotations": notes},
                "spec": {},
                "status": {
                    "capacity": room,
                    "allocatable": room,
                    "conditions": [{"type": "Ready", "status": "True"}],
                },
            }
        )

    def objects(self):
        return self.others + self.nodes + self.running + self.waiting

    # Traits. Each returns the cluster, so that they chain.

    def with_policy(self, **spec):
        self.others[0]["spec"] |= spec
        return self

    def own_requests(self):
        """As under a vertical autoscaler: no two pods ask for the same CPU and memory."""
        for p in self.waiting + self.running:
            resources(p)["requests"] = {
                "cpu": f"{self.random.randrange(100, 2000)}m",
                "memory": f"{self.random.randrange(512, 32768)}Mi",
            }
        return self

    def namespaces(self):
        for p in self.waiting[1:]:
            p["metadata"]["namespace"] = f"team-{self.random.randrange(max(self.size // 25, 2))}"
        return self

    def selectors(self):
        """Taint a tenth of the nodes. Pods select a zone, tolerate a pool and avoid three nodes."""
        rng = self.random
        for n in self.nodes[::10]:
            n["spec"]["taints"] = [
                {
                    "key": "dedicated",
                    "value": n["metadata"]["labels"]["pool"],
                    "effect": "NoSchedule",
                }
            ]
        for p in self.waiting:
            avoid = [
                {
                    "key": HOST,
                    "operator": "NotIn",
                    "values": [f"n{rng.randrange(self.size)}" for _ in range(3)],
                }
            ]
            p["spec"] |= {
                "nodeSelector": {ZONE: f"z{rng.randrange(5)}"},
                "tolerations": [
                    {
                        "key": "dedicated",
                        "value": f"pool-{rng.randrange(self.size // 10 + 1)}",
                        "effect": "NoSchedule",
                    }
                ],
            }
            p["spec"].setdefault("affinity", {})["nodeAffinity"] = {
                REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": avoid}]}
            }
        return self

    def apps(self):
        """Groups of four pods: spread by zone or by host, apart by host, or together by rack."""
        for i, p in enumerate(self.waiting):
            app = f"app-{i // 4}"
            p["metadata"]["labels"]["app"], peers = (
                app,
                {"labelSelector": {"matchLabels": {"app": app}}},
            )
            p["metadata"]["namespace"] = self.waiting[i // 4 * 4]["metadata"]["namespace"]
            if (sort := i // 4 % 4) < 2:
                p["spec"]["topologySpreadConstraints"] = [
                    {
                        "maxSkew": 1,
                        "topologyKey": (ZONE, HOST)[sort],
                        "whenUnsatisfiable": "DoNotSchedule",
                        **peers,
                    }
                ]
            else:
                kind, key = (("podAntiAffinity", HOST), ("podAffinity", "rack"))[sort - 2]
                p["spec"].setdefault("affinity", {})[kind] = {
                    REQUIRED: [{"topologyKey": key, **peers}]
                }
        return self

    def volumes(self, share=1.0):
        """A claim each, bound to a volume of one zone or, for a fifth, of one node."""
        for p in self.waiting:
            if self.random.random() >= share:
                continue
            name, at = f"data-{p['metadata']['name']}", self.random.randrange(self.size)
            key, value = (
                (HOST, f"n{at}")
                if self.random.random() < 0.2
                else (ZONE, p["spec"].get("nodeSelector", {}).get(ZONE, f"z{at % 5}"))
            )
            p["spec"]["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]
            self.others += [
                {
                    "apiVersion": "v1",
                    "kind": "PersistentVolumeClaim",
                    "spec": {"volumeName": name},
                    "status": {"phase": "Bound"},
                    "metadata": {
                        "name": name,
                        "namespace": p["metadata"]["namespace"],
                        "annotations": {"pv.kubernetes.io/bind-completed": "yes"},
                    },
                },
                {
                    "apiVersion": "v1",
                    "kind": "PersistentVolume",
                    "metadata": {"name": name},
                    "spec": {
                        "nodeAffinity": {
                            "required": {
                                "nodeSelectorTerms": [
                                    {
                                        "matchExpressions": [
                                            {"key": key, "operator": "In", "values": [value]}
                                        ]
                                    }
                                ]
                            }
                        }
                    },
                },
            ]
        return self

    def priorities(self, count):
        for p in self.waiting + self.running:
            p["spec"]["priority"] = 10 * self.random.randrange(count)
        return self

    def several_slices(self, share=1.0, mixed=True):
        """Two to eight slices of one profile or, if `mixed`, one to four each of two or three."""
        rng = self.random
        for p in self.waiting:
            if rng.random() < share:
                some = rng.sample(PROFILES, rng.randint(1, 3) if mixed else 1)
                resources(p)["limits"] = {
                    mig(s): str(rng.randint(1, 4) if len(some) > 1 else rng.randint(2, 8))
                    for s in some
                }
        return self

    def gated(self):
        for p in self.waiting:
            p["spec"]["schedulingGates"] = [{"name": "reslice.dev/placement"}]
            p["status"]["conditions"] = [
                {"type": "PodScheduled", "status": "False", "reason": "SchedulingGated"}
            ]
        for p in self.waiting + self.running:
            p["metadata"]["annotations"]["reslice.dev/expected-duration"] = (
                f"{self.random.randrange(5, 600)}m"
            )
        return self.with_policy(ordered=True)

    def movable(self):
        for p in self.running:
            if self.random.random() < 0.5:
                p["metadata"]["annotations"]["reslice.dev/movable"] = "true"
                p["metadata"]["ownerReferences"] = [
                    {"kind": "ReplicaSet", "name": "rs", "controller": True}
                ]
        return self

    def budgets(self):
        """One disruption budget for each twenty running pods."""
        for i, p in enumerate(self.running):
            p["metadata"]["labels"]["app"] = f"svc-{i // 20}"
        self.others += [
            {
                "apiVersion": "policy/v1",
                "kind": "PodDisruptionBudget",
                "metadata": {"name": f"svc-{i}", "namespace": "default"},
                "spec": {"selector": {"matchLabels": {"app": f"svc-{i}"}}},
                "status": {"disruptionsAllowed": i % 2},
            }
            for i in range(len(self.running) // 20 + 1)
        ]
        return self

    def by_memory(self, sizes):
        """As typed, with no UID, so that the command translates them as the webhook would."""
        for p in self.waiting:
            del p["metadata"]["uid"], p["status"]
            resources(p)["limits"] = {"reslice.dev/gpu-memory": f"{self.random.choice(sizes)}Mi"}
        return self

    def shared(self):
        self.others.append(policy("gib", "SharingPolicy", resourceName=GIB, shareMiB=1024))
        for n in self.nodes:
            n["metadata"]["annotations"] = {
                f"reslice.dev/status-gpu-{i}": "whole=free" for i in range(8)
            }
        return self

    def by_shares(self, share=1.0):
        """Plain requests for 1 to 60 shares of 1 GiB."""
        for p in self.waiting:
            if share == 1 or self.random.random() < share:
                resources(p)["limits"] = {GIB: str(self.random.randint(1, 60))}
        return self

    def several_of_own_profile(self):
        """One to four slices of the profile that the pod has, whichever model that belongs to."""
        for p in self.waiting:
            resources(p)["limits"] = dict.fromkeys(
                resources(p)["limits"], str(self.random.randint(1, 4))
            )
        return self

    def running_apart(self):
        """Groups of eight running pods, each with a label and an anti-affinity of its own."""
        for i, p in enumerate(self.running):
            labels = {"set": f"set-{i % (len(self.running) // 8 + 1)}"}
            p["metadata"]["labels"] |= labels
            term = {"topologyKey": HOST, "labelSelector": {"matchLabels": labels}}
            p["spec"]["affinity"] = {"podAntiAffinity": {REQUIRED: [term]}}
        return self

    def as_served(self):
        """Add what a controller, the API server and the kubelet put on a real pod."""
        token = {"mountPath": "/var/run/secrets/kubernetes.io/serviceaccount", "name": "token"}
        sources = [
            {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
            {"configMap": {"items": [{"key": "ca.crt", "path": "ca.crt"}], "name": "root-ca"}},
        ]
        for p in self.waiting + self.running:
            name, image = p["metadata"]["name"], "registry.example.com/team/trainer:2025.01.1"
            p["metadata"]["labels"]["batch.kubernetes.io/job-name"] = name
            p["metadata"]["ownerReferences"] = [
                {
                    "apiVersion": "batch/v1",
                    "kind": "Job",
                    "name": name,
                    "uid": name,
                    "controller": True,
                }
            ]
            p["spec"]["containers"][0] |= {
                "image": image,
                "command": ["python", "-m", "trainer", f"--run={name}"],
                "env": [{"name": f"SETTING_{n}", "value": f"{name}-{n}"} for n in range(8)],
                "terminationMessagePath": "/dev/termination-log",
                "volumeMounts": [token],
            }
            p["spec"]["volumes"] = [{"name": "token", "projected": {"sources": sources}}]
            p["spec"]["tolerations"] = [
                {"key": f"node.kubernetes.io/{key}", "operator": "Exists", "effect": "NoExecute"}
                for key in ("not-ready", "unreachable")
            ]
            if "nodeName" in p["spec"]:
                p["status"]["conditions"] = [
                    {"type": met, "status": "True", "lastTransitionTime": ago(60)}
                    for met in ("PodScheduled", "Initialized", "Ready", "ContainersReady")
                ]
                p["status"]["containerStatuses"] = [
                    {
                        "name": "main",
                        "containerID": f"containerd://{name:0>64}",
                        "imageID": f"{image}@sha256:{0:064}",
                        "state": {"running": {"startedAt": ago(60)}},
                        "volumeMounts": [token],
                    }
                ]
        return self


@shape
def like(size, seed):
    """Half-full nodes and six kinds of pod: the easiest shape, and the yardstick."""
    return Cluster(size, seed).objects()


@shape
def like_full(size, seed):
    """A full cluster and a backlog of six kinds of pod."""
    return Cluster(size, seed, "full").objects()


@shape
def own_requests(size, seed):
    """Every pod has its own CPU and memory request."""
    return Cluster(size, seed).own_requests().objects()


@shape
def backlog(size, seed):
    """Nothing can be served; every pod has its own requests, in many namespaces."""
    return Cluster(size, seed, "full").own_requests().namespaces().objects()


@shape
def backlog_gaps(size, seed):
    """The same with some 1g gaps, so that space is held."""
    return Cluster(size, seed, "gaps").own_requests().namespaces().objects()


@shape
def selectors(size, seed):
    """Node selectors, tolerations and node affinity that differ from pod to pod."""
    return Cluster(size, seed).selectors().objects()


@shape
def affinity(size, seed):
    """Topology spread, pod affinity and anti-affinity."""
    return Cluster(size, seed).apps().objects()


@shape
def affinity_selectors(size, seed):
    """Spread and affinity on pods that also have node affinities of their own."""
    return Cluster(size, seed).selectors().apps().objects()


@shape
def volumes(size, seed):
    """A bound claim for each pod."""
    return Cluster(size, seed).volumes().objects()


@shape
def priorities(size, seed):
    """A full cluster with size / 5 priorities."""
    return Cluster(size, seed, "gaps").priorities(max(size // 5, 2)).objects()


@shape
def several_slices(size, seed):
    """Pods with two to eight slices of one profile."""
    return Cluster(size, seed).several_slices(mixed=False).objects()


@shape
def several_slices_full(size, seed):
    """The same as a backlog."""
    return Cluster(size, seed, "full").several_slices(mixed=False).objects()


@shape
def mixed_slices(size, seed):
    """Pods with slices of up to three profiles."""
    return Cluster(size, seed).several_slices().objects()


@shape
def mixed_slices_full(size, seed):
    """The same as a backlog."""
    return Cluster(size, seed, "full").several_slices().objects()


@shape
def mixed_models(size, seed):
    """Five GPU models."""
    return Cluster(size, seed, models=list(MODELS)).objects()


@shape
def bystanders(size, seed):
    """Thirty pods without a GPU on each node: 150,000 at size 5,000."""
    c = Cluster(size, seed)
    c.running += [
        pod(f"web-{i}", {}, f"team-{i % 200}", on=f"n{i % size}", age=9000)
        for i in range(30 * size)
    ]
    return c.own_requests().objects()


@shape
def policies(size, seed):
    """A PartitionPolicy with keepReady, and a SharingPolicy, for each pool of ten nodes."""
    c = Cluster(size, seed)
    c.others = []
    for i in range(size // 10 + 1):
        pool = {"matchLabels": {"pool": f"pool-{i}"}}
        c.others += [
            policy(f"pool-{i}", age=10**6 + i, nodeSelector=pool, keepReady={"1g.10gb": 2}),
            policy(
                f"pool-{i}",
                "SharingPolicy",
                10**6 + i,
                nodeSelector=pool,
                replicas=4,
                devices={"profiles": ["1g.20gb"]},
            ),
        ]
    return c.objects()


@shape
def whole_auto(size, seed):
    """Under migMode Auto, half of the pods want one to eight whole GPUs, and half a slice."""
    c = Cluster(size, seed, "whole").with_policy(migMode="Auto")
    for p in c.waiting[::2]:
        resources(p)["limits"] = {"nvidia.com/gpu": str(c.random.choice((1, 1, 2, 4, 8)))}
    return c.objects()


@shape
def shares(size, seed):
    """Plain requests for 1 to 60 shares of 1 GiB."""
    return Cluster(size, seed, "empty").shared().by_shares().objects()


@shape
def by_memory(size, seed):
    """Requests by memory in whole GiB from 1 to 60, which become slices."""
    return Cluster(size, seed).by_memory(range(1024, 61441, 1024)).objects()


@shape
def by_memory_own(size, seed):
    """Requests by memory, each of its own size in MiB, which become slices."""
    return Cluster(size, seed).by_memory(range(1024, 61441)).objects()


@shape
def by_memory_full(size, seed):
    """Requests by memory in whole GiB from 1 to 60, as a backlog."""
    return Cluster(size, seed, "full").by_memory(range(1024, 61441, 1024)).objects()


@shape
def by_memory_own_full(size, seed):
    """Requests by memory, each of its own size in MiB, as a backlog."""
    return Cluster(size, seed, "full").by_memory(range(1024, 61441)).objects()


@shape
def by_memory_shares(size, seed):
    """Requests by memory in whole GiB from 1 to 60, which become shares."""
    return Cluster(size, seed, "empty").shared().by_memory(range(1024, 61441, 1024)).objects()


@shape
def ordered(size, seed):
    """Ordered, with durations and own requests."""
    return Cluster(size, seed).own_requests().gated().objects()


@shape
def ordered_backlog(size, seed):
    """The same on a nearly full cluster."""
    return Cluster(size, seed, "gaps").own_requests().namespaces().gated().objects()


@shape
def preempt(size, seed):
    """A full cluster, five priorities, own requests, disruption budgets, eviction: Preempt."""
    return (
        Cluster(size, seed, "full")
        .own_requests()
        .priorities(5)
        .budgets()
        .with_policy(eviction="Preempt")
        .objects()
    )


@shape
def defragment(size, seed):
    """A nearly full cluster of one priority, half of its pods movable, eviction: Defragment."""
    return (
        Cluster(size, seed, "gaps")
        .own_requests()
        .movable()
        .with_policy(eviction="Defragment")
        .objects()
    )


@shape
def never_ran(size, seed):
    """Nodes without reslice's annotations, whose layouts are estimated."""
    c = Cluster(size, seed, "gaps")
    for n in c.nodes:
        n["metadata"]["annotations"] = {}
    return c.objects()


@shape
def everything(size, seed):
    """A nearly full cluster under the default policy, with a bit of each trait of plain pods."""
    c = (
        Cluster(size, seed, "gaps", list(MODELS))
        .own_requests()
        .namespaces()
        .selectors()
        .apps()
        .volumes(0.3)
    )
    return c.priorities(10).several_slices(0.1, mixed=False).objects()


@shape
def as_served(size, seed):
    """`like`, with pods as large as those of a real cluster."""
    return Cluster(size, seed).as_served().objects()


# Shapes that combine traits.


@shape
def ordered_shares(size, seed):
    """Ordered, with plain requests for shares."""
    return Cluster(size, seed, "empty").shared().by_shares().own_requests().gated().objects()


@shape
def ordered_by_memory(size, seed):
    """Ordered, with requests by memory that become slices."""
    return Cluster(size, seed).gated().by_memory(range(1024, 61441)).objects()


@shape
def ordered_shares_by_memory(size, seed):
    """Ordered. Half of the pods ask for shares, and half by memory, each for its own size."""
    c = Cluster(size, seed, "empty").shared().gated()
    return c.by_memory(range(1024, 61441)).by_shares(0.5).objects()


@shape
def ordered_affinity(size, seed):
    """Ordered, nearly full, with selectors, spread and affinity."""
    return Cluster(size, seed, "gaps").own_requests().selectors().apps().gated().objects()


@shape
def preempt_affinity(size, seed):
    """`preempt`, for pods with selectors, spread and affinity."""
    c = Cluster(size, seed, "full").own_requests().selectors().apps().priorities(5).budgets()
    return c.with_policy(eviction="Preempt").objects()


@shape
def preempt_mixed_slices(size, seed):
    """`preempt`, for pods with slices of up to three profiles."""
    c = Cluster(size, seed, "full").several_slices().priorities(5).budgets()
    return c.with_policy(eviction="Preempt").objects()


@shape
def defragment_affinity(size, seed):
    """`defragment`, for pods with volumes, spread and affinity."""
    c = Cluster(size, seed, "gaps").own_requests().apps().volumes(0.3).movable()
    return c.with_policy(eviction="Defragment").objects()


@shape
def mixed_models_several(size, seed):
    """Five GPU models, and pods with one to four slices."""
    return Cluster(size, seed, models=list(MODELS)).several_of_own_profile().objects()


@shape
def mixed_models_by_memory(size, seed):
    """Five GPU models, nearly full, and requests by memory from pods with selectors."""
    c = Cluster(size, seed, "gaps", list(MODELS)).own_requests().selectors()
    return c.by_memory(range(1024, 61441)).objects()


@shape
def running_apart(size, seed):
    """Running pods have anti-affinities, which every waiting pod must be checked against."""
    return Cluster(size, seed).apps().running_apart().objects()


# `like`, but for default/p0. The API server would accept each of these pods.


def like_but(size, seed, limits=None, **spec):
    c = Cluster(size, seed)
    c.waiting[0]["spec"] |= spec
    resources(c.waiting[0])["limits"] |= limits or {}
    return c.objects()


def anti_affinity_terms():
    terms = [
        {"topologyKey": HOST, "labelSelector": {"matchLabels": {"app": f"app-{i}"}}}
        for i in range(ABSURD)
    ]
    return {"podAntiAffinity": {REQUIRED: terms}}


@shape
def absurd_anti_affinity(size, seed):
    """One pod has 5,000 anti-affinity terms."""
    return like_but(size, seed, affinity=anti_affinity_terms())


@shape
def absurd_bound_pod(size, seed):
    """One running pod has 5,000 anti-affinity terms."""
    c = Cluster(size, seed).apps()
    c.running[0]["spec"]["affinity"] = anti_affinity_terms()
    return c.objects()


@shape
def absurd_node_affinity(size, seed):
    """One pod has 5,000 node affinity terms."""
    terms = [
        {"matchExpressions": [{"key": f"key-{i}", "operator": "Exists"}]} for i in range(ABSURD)
    ]
    return like_but(size, seed, affinity={"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}})


@shape
def absurd_spread(size, seed):
    """One pod has 5,000 topology spread constraints."""
    rules = [
        {
            "maxSkew": 1,
            "topologyKey": f"key-{i}",
            "whenUnsatisfiable": "DoNotSchedule",
            "labelSelector": {},
        }
        for i in range(ABSURD)
    ]
    return like_but(size, seed, topologySpreadConstraints=rules)


@shape
def absurd_tolerations(size, seed):
    """One pod has 5,000 tolerations."""
    return like_but(
        size, seed, tolerations=[{"key": f"key-{i}", "operator": "Exists"} for i in range(ABSURD)]
    )


@shape
def absurd_profiles(size, seed):
    """One pod asks for 5,000 profiles that no GPU has."""
    return like_but(size, seed, {mig(f"1g.{1000 + i}gb"): "1" for i in range(ABSURD)})


@shape
def absurd_resources(size, seed):
    """One pod asks for 5,000 other extended resources."""
    return like_but(size, seed, {f"example.com/thing-{i}": "1" for i in range(ABSURD)})


@shape
def absurd_count(size, seed):
    """One pod asks for two billion slices."""
    return like_but(size, seed, {mig("1g.10gb"): "2000000000"})


@shape
def absurd_containers(size, seed):
    """One pod has 5,000 containers, each with a slice and a host port."""
    one = {"image": "job", "resources": {"limits": {mig("1g.10gb"): "1"}}}
    containers = [
        one | {"name": f"c{i}", "ports": [{"containerPort": 80, "hostPort": 10_000 + i}]}
        for i in range(ABSURD)
    ]
    return like_but(size, seed, containers=containers)


@shape
def absurd_volumes(size, seed):
    """One pod mounts 5,000 claims."""
    claims = [
        {"name": f"v{i}", "persistentVolumeClaim": {"claimName": f"v{i}"}} for i in range(ABSURD)
    ]
    return like_but(size, seed, volumes=claims)
