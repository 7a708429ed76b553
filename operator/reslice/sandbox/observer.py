"""What a user of the sandbox does and sees: pods, nodes and Events."""

from collections.abc import Mapping

from reslice.model.nodes import Node, parse_node
from reslice.model.profiles import resource_of
from reslice.model.records import Json
from reslice.sandbox.binaries import SandboxError
from reslice.sandbox.client import Client
from reslice.sandbox.processes import wait_until


def slice_pod(name: str, slices: Mapping[str, int], image: str = "busybox") -> Json:
    return pod_with(name, {resource_of(profile): n for profile, n in slices.items()}, image)


def pod_with(name: str, limits: Mapping[str, int], image: str = "busybox") -> Json:
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {
            "restartPolicy": "Never",
            "containers": [{"name": "main", "image": image, "resources": {"limits": limits}}],
        },
    }


class Observer:
    def __init__(self, client: Client, namespace: str = "default") -> None:
        self.client = client
        self.namespace = namespace
        self.pods_path = f"/api/v1/namespaces/{namespace}/pods"

    def node(self, name: str) -> Node:
        return parse_node(self.client.get(f"/api/v1/nodes/{name}"))

    def pod(self, name: str) -> Json:
        found: Json = self.client.get(f"{self.pods_path}/{name}")
        return found

    def is_running(self, name: str) -> bool:
        status = self.pod(name)["status"]
        if status["phase"] == "Failed":
            raise SandboxError(f"Pod {name} failed: {status.get('reason')} {status.get('message')}")
        # A container that cannot start can leave its pod in the phase Running.
        return any(container["ready"] for container in status.get("containerStatuses", ()))

    def await_running(self, *names: str) -> None:
        wait_until(lambda: all(map(self.is_running, names)), f"{', '.join(names)} to run")

    def delete(self, *names: str) -> None:
        for name in names:
            self.client.delete(f"{self.pods_path}/{name}")
        wait_until(lambda: self._pod_names().isdisjoint(names), f"{', '.join(names)} to be gone")

    def events(self, name: str) -> dict[str, str]:
        """reslice's messages about an object of this name, by reason."""
        selector = f"involvedObject.name={name},source=reslice"
        found = self.client.get("/api/v1/events", fieldSelector=selector)["items"]
        return {
            event["reason"]: event["message"]
            for event in found
            if event["involvedObject"]["kind"] != "Pod"
            or event["metadata"]["namespace"] == self.namespace
        }

    def await_event(self, name: str, reason: str, saying: str = "") -> str:
        def message() -> str | None:
            text = self.events(name).get(reason)
            return text if text and saying in text else None

        return wait_until(message, f"an Event {reason} on {name} {saying}".strip())

    def _pod_names(self) -> set[str]:
        return {pod["metadata"]["name"] for pod in self.client.get(self.pods_path)["items"]}
