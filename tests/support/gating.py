"""Pods as the webhook leaves them, and a world whose planner releases them."""

from collections import Counter

from reslice.kube.gating import pinned
from reslice.model.names import ASSIGNMENT_ANNOTATION, GATE, REQUEST_ANNOTATION
from reslice.model.pods import parse_pod
from reslice.model.requests import ContainerRequest, GpuFilter, MemoryRequest, encode_request
from tests.support.builders import World, pod

SHARED = "nvidia.com/gpu.shared"


def gated(key, *profiles, others=(), **options):
    gates = [{"name": name} for name in (*others, GATE)]
    return pod(key, *profiles, status={}, schedulingGates=gates, **options)


def ask(resource=SHARED, container="main", **fields):
    return ContainerRequest(container=container, resource=resource, **fields)


def asking_memory(key, *asks, gpus=None, volcano=False, **options):
    request = MemoryRequest(containers=asks, gpus=GpuFilter(**gpus or {}), volcano=volcano)
    containers = [
        {"name": a.container, "resources": {"limits": {a.resource: str(a.count * a.shares)}}}
        for a in asks
    ]
    metadata = {"annotations": {REQUEST_ANNOTATION: encode_request(request, {})}}
    return gated(key, metadata=metadata, containers=containers, **options)


class GatedWorld(World):
    def __init__(self, *objects, **snapshot_fields):
        self.causes = {}
        """By pod name, why it was released."""
        super().__init__(*objects, **snapshot_fields)

    def is_gated(self, name):
        return bool(self.pods[name]["spec"].get("schedulingGates"))

    def devices(self, name):
        """As recorded on the pod, such as `n1 0:whole 1:whole`."""
        record = parse_pod(self.pods[name]).assignment
        return record and " ".join(
            [record.node, *(f"{seat.gpu}:{seat.instance}" for seat in record.devices)]
        )

    def share(self, key, name, place, count=1):
        """The agent has given a pod these shares, whatever is recorded on it."""
        self.seats[key] = Counter({(name, place): count})
        self._seat(name, [place])

    def write(self):
        decided = super().write()
        for release in decided.releases:
            raw = self.pods[release.pod.name]
            if release.evicts:
                self.delete(release.pod.name)
            if record := release.assignment:
                raw["metadata"]["annotations"][ASSIGNMENT_ANNOTATION] = record.model_dump_json()
                if release.pins:
                    pin = pinned(raw["spec"], record.node)["affinity"]
                    raw["spec"]["affinity"] = raw["spec"].get("affinity", {}) | pin
            raw["spec"].pop("schedulingGates", None)
            self.causes[release.pod.name] = release.cause
            self.writes += 1
        return decided

    def write_twice(self):
        """A pod that needs its very devices is released by the plan after its reservation's."""
        self.write()
        return self.write()

    def _admit(self, subject, name):
        record, is_pinned = subject.assignment, "affinity" in self.pods[subject.name]["spec"]
        if record and record.node != name and (is_pinned or not subject.slices):
            return False
        if subject.slices or not (record and record.devices):
            return super()._admit(subject, name)
        shares = {a.container: a.shares for a in subject.memory_request.containers}
        self.seats[subject.key] = Counter()
        for seat in subject.assignment.devices:
            self.seats[subject.key][name, seat.place] += shares[seat.container]
        self.bind(subject.name, name, admitted=True)
        self._seat(name, [seat.place for seat in subject.assignment.devices])
        return True
