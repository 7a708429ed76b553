"""The pod-resources service, with the real one's blind spots and rate limit."""

import threading
import time
from collections.abc import Callable, Iterable

import grpc

from reslice.kube.protos import podresources_pb2 as api
from reslice.kube.protos import podresources_pb2_grpc as rpc
from reslice.sandbox.kubelet.plugins import Plugins
from reslice.sandbox.kubelet.workloads import Workload, containers, is_one_off

CALLS_PER_SECOND = 100
BURST = 10


class PodResources(rpc.PodResourcesListerServicer):
    def __init__(self, active: Callable[[], Iterable[Workload]], plugins: Plugins) -> None:
        self._active = active
        self._plugins = plugins
        self._lock = threading.Lock()
        self._tokens: float = BURST
        self._refilled = time.monotonic()

    def List(self, request: object, context: grpc.ServicerContext) -> api.ListPodResourcesResponse:
        self._limit_rate(context)
        return api.ListPodResourcesResponse(pod_resources=map(_describe, self._active()))

    def GetAllocatableResources(
        self, request: object, context: grpc.ServicerContext
    ) -> api.AllocatableResourcesResponse:
        self._limit_rate(context)
        return api.AllocatableResourcesResponse(
            devices=[
                entry
                for resource, listing in self._plugins.listings().items()
                for entry in _entries(resource, listing.healthy)
            ]
        )

    def _limit_rate(self, context: grpc.ServicerContext) -> None:
        with self._lock:
            now = time.monotonic()
            self._tokens = min(BURST, self._tokens + (now - self._refilled) * CALLS_PER_SECOND)
            self._refilled = now
            if self._tokens < 1:
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "rejected by rate limit")
            self._tokens -= 1


def _describe(workload: Workload) -> api.PodResources:
    spec, metadata = workload.spec, workload.pod["metadata"]
    described = api.PodResources(name=metadata["name"], namespace=metadata["namespace"])
    for container in containers(spec):
        if not is_one_off(container, spec):
            devices = described.containers.add(name=container["name"]).devices
            for grant in workload.grants:
                if grant.container == container["name"]:
                    devices.extend(_entries(grant.resource, grant.ids))
    return described


def _entries(resource: str, ids: Iterable[str]) -> list[api.ContainerDevices]:
    """One entry per device, not per resource, as the real one answers."""
    return [api.ContainerDevices(resource_name=resource, device_ids=[device]) for device in ids]
