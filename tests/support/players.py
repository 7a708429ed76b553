"""Plays Volcano, Kueue and the autoscalers on a real API server, by the rules that they admit by.

None of them can be installed for the tests. Each `step` is one of their cycles, and returns
whether its work is done.
"""

from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime

from reslice.model.names import SCALE_DOWN_DISABLED
from reslice.model.neighbours import APIS
from reslice.model.nodes import parse_node
from reslice.model.pods import effective_request, parse_pod
from reslice.model.quantities import amounts
from reslice.sandbox.client import ApiError
from tests.support import gangs

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def install(client, stack, *groups):
    """Defines the kinds of these API groups, with any fields, until the stack is closed."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for api in (api for api in APIS if api.group in groups):
        name = f"{api.plural}.{api.group}"
        spec = {
            "group": api.group,
            "scope": "Namespaced" if api.is_namespaced else "Cluster",
            "names": {"plural": api.plural, "kind": api.kind},
            "versions": [
                {"name": api.versions[0], "served": True, "storage": True, "schema": schema}
            ],
        }
        about = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        client.apply([about | {"metadata": {"name": name}, "spec": spec}])
        stack.callback(client.delete, f"{CRDS}/{name}")


def create(stage, raw):
    """Returns its path."""
    api, metadata = gangs.api_of(raw), dict(raw["metadata"])
    del metadata["creationTimestamp"]
    metadata |= {"namespace": stage.namespace} if api.is_namespaced else {}
    within = f"namespaces/{stage.namespace}/" if api.is_namespaced else ""
    collection = f"/apis/{raw['apiVersion']}/{within}{api.plural}"
    stage.client.post(collection, raw | {"metadata": metadata})
    stage.stack.callback(stage.client.delete, f"{collection}/{metadata['name']}")
    return f"{collection}/{metadata['name']}"


def free(stage):
    """By node: allocatable, less the requests of its pods."""
    room = {it.name: Counter(stage.node(it.name).allocatable) for it in stage.nodes}
    for pod in map(parse_pod, stage.client.get("/api/v1/pods")["items"]):
        if pod.node in room and not pod.finished:
            room[pod.node].subtract(pod.requests)
    return room


def spread(room, requests):
    """Returns a node for each request, or None if not all fit."""
    hosts = []
    for wanted in requests:
        fitting = (name for name in room if all(room[name][k] >= n for k, n in wanted.items()))
        if not (name := next(fitting, None)):
            return None
        room[name].subtract(wanted)
        hosts.append(name)
    return hosts


def submit(stage, name, profile, labels=None, notes=None, **spec):
    body = stage.pod_asking(name, {f"nvidia.com/mig-{profile}": "1"}, notes, **spec)
    body["metadata"]["labels"] = labels or {}
    stage.client.post(stage.pods_path, body)


class GangScheduler:
    """Binds all of these pods or none, and none while one has a gate."""

    def __init__(self, stage, names):
        self._stage, self.names = stage, names

    def step(self):
        stage = self._stage
        pods = [stage.pod(name) for name in self.names]
        if any(pod["spec"].get("schedulingGates") for pod in pods):
            return False
        waiting = [pod for pod in pods if "nodeName" not in pod["spec"]]
        hosts = spread(free(stage), [effective_request(pod["spec"]) for pod in waiting])
        for at, name in enumerate(pod["metadata"]["name"] for pod in waiting):
            if hosts is None:
                refused = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
                status = {"status": {"conditions": [refused]}}
                stage.client.patch(f"{stage.pods_path}/{name}/status", status)
                continue
            binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": hosts[at]}}
            with suppress(ApiError):  # A refused bind is tried again in the next cycle.
                stage.client.post(f"{stage.pods_path}/{name}/binding", binding)
        return not waiting


class Volcano:
    """Admits a group once the cluster has its `minResources`, and only then makes its pods."""

    def __init__(self, stage, name, size, profile):
        self._stage, self._name, self._profile = stage, name, profile
        create(stage, gangs.volcano_job(name, worker=(size, gangs.template(profile))))
        self._path = create(stage, gangs.volcano_group(name, size, {profile: size}, job=name))
        self.scheduler = GangScheduler(stage, [f"{name}-{at}" for at in range(size)])

    def step(self):
        stage = self._stage
        group = stage.client.get(self._path)
        if group["status"]["phase"] == "Pending":
            room, wanted = sum(free(stage).values(), Counter()), group["spec"]["minResources"]
            if any(room[k] < n for k, n in amounts(wanted).items() if k.startswith("nvidia.com")):
                return False
            stage.client.patch(self._path, {"status": {"phase": "Inqueue"}})
            notes = {"scheduling.k8s.io/group-name": self._name, "volcano.sh/task-spec": "worker"}
            for name in self.scheduler.names:
                submit(stage, name, self._profile, notes=notes, schedulerName="volcano")
        if has_bound := self.scheduler.step():
            stage.client.patch(self._path, {"status": {"phase": "Running"}})
        return has_bound


class Kueue:
    """Admits a Workload once one rack's allocatable holds its pods, and pins each to its host."""

    def __init__(self, stage, name, size, profile):
        self._stage, self._name, self._profile = stage, name, profile
        wanted = gangs.workload(name, size, profile, topology={"required": gangs.RACK})
        self._path, self.names = create(stage, wanted), [f"{name}-{at}" for at in range(size)]
        self.hosts = None

    def step(self):
        stage, requests = self._stage, [{f"nvidia.com/mig-{self._profile}": 1}] * len(self.names)
        room, rack = (
            free(stage),
            {it.name: stage.node(it.name).labels[gangs.RACK] for it in stage.nodes},
        )
        racks = ({k: it for k, it in room.items() if rack[k] == one} for one in set(rack.values()))
        self.hosts = next(filter(None, (spread(nodes, requests) for nodes in racks)), None)
        if self.hosts:
            status = gangs.admission(Counter(self.hosts), at=datetime.now(UTC).timestamp())
            stage.client.patch(self._path, {"status": status})
        return bool(self.hosts)

    def start(self):
        marks = {"kueue.x-k8s.io/podset": "main"}, {"kueue.x-k8s.io/workload": self._name}
        for name, host in zip(self.names, self.hosts, strict=True):
            submit(self._stage, name, self._profile, *marks, nodeSelector={gangs.HOST: host})


def karpenter_counts_as_initialized(stage, claim):
    allocatable = stage.node(claim["status"]["nodeName"]).allocatable
    return all(allocatable.get(name) for name in claim["spec"]["resources"]["requests"])


def cluster_autoscaler_would_remove(stage, name):
    """For a node with its GPU label, whose pods would fit elsewhere."""
    raw = stage.client.get(f"/api/v1/nodes/{name}")
    offered = parse_node(raw).allocatable.get("nvidia.com/gpu", 0)
    used = (offered - free(stage)[name]["nvidia.com/gpu"]) / offered if offered else 0
    return used < 0.5 and raw["metadata"]["annotations"].get(SCALE_DOWN_DISABLED) != "true"
