"""The policies of a run, and what their author expects of them."""

import time

from reslice.sandbox.client import ApiError, Client
from reslice.sandbox.processes import wait_until
from tests.chaos.evidence import (
    NAMESPACE,
    PARTS,
    SMALL_GPU_MIB,
    VGPU,
    WHOLE,
    WHOLE_GPU,
    Terms,
    resource_of,
)
from tests.chaos.jobs import HIGH_CLASS, HIGH_PRIORITY, MEMORY, PROTECTED, TURNS
from tests.chaos.journal import Journal

GPU_MIB = 81920
SHARING = {
    "turns": {"devices": {"gpus": [2]}, "resourceName": TURNS, "replicas": 2},
    "memory": {"devices": {"gpus": [3]}, "resourceName": MEMORY, "shareMiB": 38000},
    "vgpu": {"devices": {"gpus": [4, 5]}, "resourceName": VGPU, "replicas": 4},
    "parts": {"devices": {"gpus": [6, 7]}, "resourceName": PARTS, "shareMiB": 2200},
}
"""They begin with few shares, since a device is held to the most that it was ever allowed."""


class Policies:
    """Each write is repeated until the API server takes it."""

    def __init__(self, client: Client, journal: Journal) -> None:
        self.sharing: dict[str, dict] = {}
        self._client = client
        self._journal = journal
        self.partitioning: dict = {}
        self.partition(migMode="Auto", eviction="Defragment")
        self._rank_and_protect()
        for name, spec in SHARING.items():
            self.share(name, spec)

    def partition(self, **fields) -> None:
        self.partitioning |= fields
        self._apply("PartitionPolicy", "default", self.partitioning)

    def _rank_and_protect(self) -> None:
        """No controller runs, so the budget's status is written here."""
        high = {"metadata": {"name": HIGH_CLASS}, "value": HIGH_PRIORITY}
        self._client.post("/apis/scheduling.k8s.io/v1/priorityclasses", high)
        path = f"/apis/policy/v1/namespaces/{NAMESPACE}/poddisruptionbudgets"
        spec = {"selector": {"matchLabels": PROTECTED}, "maxUnavailable": 0}
        self._client.post(path, {"metadata": {"name": "protected"}, "spec": spec})
        status = {"observedGeneration": 1, "desiredHealthy": 1000, "disruptionsAllowed": 0}
        self._client.patch(f"{path}/protected/status", {"status": status})

    def share(self, name: str, spec: dict) -> None:
        self._journal.write("terms", **_terms(spec)._asdict())
        self.sharing[name] = spec
        self._apply("SharingPolicy", name, spec)

    def delete(self, name: str) -> dict:
        def gone() -> bool:
            try:
                self._client.delete(f"/apis/reslice.dev/v1alpha1/sharingpolicies/{name}")
            except ApiError as error:
                return error.status == 404
            return True

        wait_until(gone, f"policy {name} to be deleted")
        return self.sharing.pop(name)

    def offer(self, gpu: int, profile: str) -> tuple[str, int]:
        """The resource and count that an idle device should come to have."""
        for terms in map(_terms, self.sharing.values()):
            if gpu in terms.gpus and profile in terms.profiles:
                return terms.resource, terms.holders
        return WHOLE_GPU if profile == WHOLE else resource_of(profile), 1

    def _apply(self, kind: str, name: str, spec: dict) -> None:
        body = {"apiVersion": "reslice.dev/v1alpha1", "kind": kind, "metadata": {"name": name}}
        wait_until(lambda: self._client.apply([body | {"spec": spec}]), f"policy {name} to apply")


def _terms(spec: dict) -> Terms:
    devices, resource, unit = spec["devices"], spec["resourceName"], spec.get("shareMiB")
    holders = spec.get("replicas") or (SMALL_GPU_MIB if resource == PARTS else GPU_MIB) // unit
    profiles = devices.get("profiles", [WHOLE])
    return Terms(time.time(), resource, devices["gpus"], profiles, holders, unit)
