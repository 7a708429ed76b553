"""Asks the real scheduler which nodes a pod may use, without letting it bind the pod.

A probe is a copy of the pod with a claim for a device that does not exist. That is the scheduler's
last filter, so its refusal counts the nodes that passed all others, and tallies the rest by their
first failure. To learn *which* nodes passed, a second probe is barred from some nodes by resources
that only they lack. A node selector would not do, because it changes a topology spread.
"""

import copy
import itertools
import re
from collections import Counter
from contextlib import ExitStack, contextmanager

from reslice.model.nodes import parse_node
from reslice.model.pods import parse_pod
from reslice.model.storage import parse_claim, parse_namespace, parse_volume
from reslice.sandbox.client import pod_path
from tests.planning.filters.scenes import NAMESPACES

PASSED = "passed"
UNTALLIED = "untallied"
REASONS = {
    "cannot allocate all claims": PASSED,
    "were unschedulable": "cordon",
    "untolerated taint": "taint",
    "Pod's node affinity/selector": "node affinity",
    "free ports": "host port",
    "volume": "volume",
    "topology spread": "topology spread",
    "pod affinity rules": "pod affinity",
    "anti-affinity rules": "pod anti-affinity",
    "satisfy plugin(s)": UNTALLIED,  # Nodes that `matchFields` excludes meet no filter at all.
}
"""A shortage is left out: the scheduler counts a node once for each resource that it lacks."""
MEMBER = "example.com/member"
_DEVICES = "/apis/resource.k8s.io/v1"


def _all_but(node_name):
    return f"example.com/not-{node_name}"


@contextmanager
def court(plane):
    client = plane.client
    with ExitStack() as stack:

        def create(path, name, **body):
            client.post(path, {"metadata": {"name": name}, **body})
            stack.callback(client.delete, f"{path}/{name}")

        overhead = {"podFixed": {"cpu": "750m", "memory": "512Mi"}}
        create("/apis/node.k8s.io/v1/runtimeclasses", "filters", handler="x", overhead=overhead)
        create(f"{_DEVICES}/deviceclasses", "filters", spec={})
        devices = {"requests": [{"name": "none", "exactly": {"deviceClassName": "filters"}}]}
        for name, labels in NAMESPACES.items():
            path = f"/api/v1/namespaces/{name}"
            plane.create_namespace(name)
            # The namespace stays: with no controller manager, it would never finish terminating.
            stack.callback(client.delete, f"{path}/events")
            client.patch(path, {"metadata": {"labels": labels}})
            create(
                f"{_DEVICES}/namespaces/{name}/resourceclaims", "none", spec={"devices": devices}
            )
        yield Court(client)


class Court:
    def __init__(self, client):
        self.client = client
        self._numbers = itertools.count()

    @contextmanager
    def staging(self, scene):
        with ExitStack() as stack:
            for node in copy.deepcopy(scene.nodes):
                name = node["metadata"]["name"]
                marks = [MEMBER, *(_all_but(other) for other in scene.names if other != name)]
                node["status"]["allocatable"] |= dict.fromkeys(marks, "1")
                self.create(stack, "/api/v1/nodes", node)
            for volume in scene.volumes:
                self.create(stack, "/api/v1/persistentvolumes", volume)
            for claim in scene.claims:
                self._create_claim(stack, claim)
            for namespace in NAMESPACES:
                pods = f"/api/v1/namespaces/{namespace}/pods"
                stack.callback(self.client.delete, pods, gracePeriodSeconds=0)
            for pod in scene.bound:
                path, fate = pod_path(self.add(pod)), scene.fates.get(pod["metadata"]["name"])
                if fate == "terminating":
                    self.client.delete(path, gracePeriodSeconds=3600)
                elif fate == "finished":
                    self.client.patch(f"{path}/status", {"status": {"phase": "Succeeded"}})
            yield

    def create(self, stack, collection, body):
        path = f"{collection}/{body['metadata']['name']}"
        made = self.client.post(collection, body)
        if made["metadata"].get("finalizers"):
            stack.callback(self.client.patch, path, {"metadata": {"finalizers": None}})
        stack.callback(self.client.delete, path)
        return path

    def _create_claim(self, stack, claim):
        collection = f"/api/v1/namespaces/{claim['metadata']['namespace']}/persistentvolumeclaims"
        path = self.create(stack, collection, claim)
        if path.endswith("-terminating"):
            self.client.delete(path)
        elif path.endswith("-lost"):
            self.client.patch(f"{path}/status", {"status": {"phase": "Lost"}})

    def add(self, pod, **query):
        namespace = pod["metadata"]["namespace"]
        return self.client.post(f"/api/v1/namespaces/{namespace}/pods", pod, **query)

    def read(self):
        """The cluster, as the keyword arguments of `Filters`."""
        parsers = {
            "nodes": ("nodes", parse_node),
            "pods": ("pods", parse_pod),
            "namespaces": ("namespaces", parse_namespace),
            "claims": ("persistentvolumeclaims", parse_claim),
            "volumes": ("persistentvolumes", parse_volume),
        }
        return {
            name: [parse(raw) for raw in self.client.get(f"/api/v1/{plural}")["items"]]
            for name, (plural, parse) in parsers.items()
        }

    def hear(self, cases):
        """For each pod, and the nodes to bar it from (None: no bar), the scheduler's tally."""
        names = [self._probe(pod, barred) for pod, barred in cases]
        found = {}
        for event in self.client.watch("/api/v1/pods", labelSelector="probe", timeoutSeconds=120):
            for condition in event["object"]["status"].get("conditions", ()):
                found[event["object"]["metadata"]["name"]] = condition["message"]
            if found.keys() >= {*names}:
                break
        for namespace in NAMESPACES:
            self.client.delete(f"/api/v1/namespaces/{namespace}/pods", labelSelector="probe")
        return [_tally(found[name]) for name in names]

    def _probe(self, pod, barred):
        probe = copy.deepcopy(pod)
        metadata, spec = probe["metadata"], probe["spec"]
        metadata["name"] = f"probe-{next(self._numbers)}"
        metadata["labels"] = metadata["labels"] | {"probe": ""}
        spec["resourceClaims"] = [{"name": "none", "resourceClaimName": "none"}]
        if barred is not None:
            marks = dict.fromkeys([MEMBER, *map(_all_but, barred)], "1")
            spec["containers"][0]["resources"]["limits"] |= marks
        self.add(probe)
        return metadata["name"]


def _tally(message):
    reasons = re.match(r"0/\d+ nodes are available: (.*?)\.( |$)", message)
    assert reasons, message
    tally = Counter()
    for reason in reasons[1].split(", "):
        count, _, text = reason.partition(" ")
        if not count.isdigit():  # The pod was refused before any node was looked at.
            return Counter({UNTALLIED: 1})
        if not text.startswith(("Insufficient", "Too many pods")):
            (label,) = (
                label for words, label in REASONS.items() if words in text.replace("V", "v")
            )
            tally[label] += int(count)
    return tally
