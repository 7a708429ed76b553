"""One life of the kubelet, from start to kill: its two servers and four loops."""

import queue
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import grpc

from reslice.kube.protos import deviceplugin_pb2_grpc, podresources_pb2_grpc
from reslice.model.records import Json
from reslice.sandbox.client import ApiError, Client, pod_path
from reslice.sandbox.kubelet.admission import Rejection, allocate, check_fit
from reslice.sandbox.kubelet.dra import DraManager
from reslice.sandbox.kubelet.nodestatus import status_patch
from reslice.sandbox.kubelet.plugins import Plugins
from reslice.sandbox.kubelet.podresources import PodResources
from reslice.sandbox.kubelet.prestart import PreStarts
from reslice.sandbox.kubelet.workloads import Workload

RETRY_SECONDS = 1


@dataclass
class Host:
    """What outlives a kubelet."""

    name: str
    client: Client
    kubelet_dir: Path
    log_file: Path
    status_seconds: float
    workloads: dict[str, Workload] = field(default_factory=dict)  # By UID.
    resources: frozenset[str] = frozenset()  # Every name that a plugin has registered.
    boot_id: str = field(default_factory=lambda: str(uuid.uuid4()))

    def reboot(self) -> None:
        """The grants stay, as the checkpoint does."""
        self.boot_id = str(uuid.uuid4())
        for workload in self.workloads.values():
            if not workload.outcome:
                workload.lose_containers(time.time())

    def log(self, message: str) -> None:
        with self.log_file.open("a") as file:
            print(f"{datetime.now():%H:%M:%S.%f} {message}", file=file)


class Kubelet:
    def __init__(self, host: Host, blind_seconds: float = 0) -> None:
        """It serves at once, but learns of its pods only after `blind_seconds`."""
        self._sees_pods_at = time.monotonic() + blind_seconds
        self.crash: Exception | None = None
        self._host = host
        self._client = host.client
        self._node_path = f"/api/v1/nodes/{host.name}"
        self._stopped = threading.Event()
        # Every pod on the node as the watch last saw them, or one workload that may go on.
        self._news: queue.SimpleQueue[Mapping[str, Json] | Workload] = queue.SimpleQueue()
        # The workloads met in this life. After a restart, List omits pods until they are met.
        self._met: dict[str, Workload] = {}
        self._plugins = Plugins(host.kubelet_dir / "device-plugins", host.resources, host.log)
        self._pre_starts = PreStarts(self._plugins, self._stopped, self._news.put, host.log)
        self._dra = DraManager(
            host.kubelet_dir, host.client, self._stopped, self._news.put, host.log
        )
        self._servers = [
            self._serve(
                "device-plugins",
                deviceplugin_pb2_grpc.add_RegistrationServicer_to_server,
                self._plugins,
            ),
            self._serve(
                "pod-resources",
                podresources_pb2_grpc.add_PodResourcesListerServicer_to_server,
                PodResources(self._active, self._plugins),
            ),
        ]
        host.log("started")
        self._repeat(self._watch_pods)  # Not joined: it only reads, and ends with its watch.
        self._writers = list(
            map(self._repeat, (self._sync_pods, self._report_devices, self._dra.scan))
        )

    def stop(self) -> None:
        self._halt()
        for thread in self._writers:
            thread.join()
        self._host.resources = frozenset(self._plugins.listings())

    def _halt(self) -> None:
        self._stopped.set()
        self._news.put({})  # Wakes the main loop.
        for server in self._servers:
            server.stop(None).wait()
        self._plugins.close()

    def _serve(self, folder: str, add: Callable[..., None], servicer: object) -> grpc.Server:
        directory = self._host.kubelet_dir / folder
        directory.mkdir(exist_ok=True)
        for path in directory.iterdir():
            if path.is_socket():  # This is how plugins learn that they must register again.
                path.unlink(missing_ok=True)
        server = grpc.server(ThreadPoolExecutor(8))
        add(servicer, server)
        server.add_insecure_port(f"unix://{directory}/kubelet.sock")
        server.start()
        return server

    def _repeat(self, step: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            while not self._stopped.is_set():
                try:
                    step()
                except OSError as error:
                    if not self._stopped.wait(RETRY_SECONDS):
                        self._host.log(f"retrying after: {error}")
                except Exception as error:
                    if not self._stopped.is_set():
                        self.crash = error
                        self._host.log(f"crashed: {traceback.format_exc()}")
                        self._halt()

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    def _active(self) -> list[Workload]:
        return [workload for workload in list(self._met.values()) if not workload.outcome]

    def _report_devices(self) -> None:
        status = self._client.get(self._node_path)["status"]
        counts = {name: listing.count() for name, listing in self._plugins.listings().items()}
        if patch := status_patch(status, counts, self._host.boot_id):
            self._client.patch(f"{self._node_path}/status", {"status": patch})
        self._stopped.wait(self._host.status_seconds)

    def _watch_pods(self) -> None:
        if self._stopped.wait(self._sees_pods_at - time.monotonic()):
            return
        mine = {"fieldSelector": f"spec.nodeName={self._host.name}"}
        listing = self._client.get("/api/v1/pods", **mine)
        oldest_first = sorted(listing["items"], key=lambda p: p["metadata"]["creationTimestamp"])
        pods = {pod["metadata"]["uid"]: pod for pod in oldest_first}
        self._news.put(dict(pods))
        since = listing["metadata"]["resourceVersion"]
        events = self._client.watch(
            "/api/v1/pods", **mine, resourceVersion=since, timeoutSeconds=30
        )
        for event in events:
            if event["type"] == "ERROR" or self._stopped.is_set():
                return
            uid = event["object"]["metadata"]["uid"]
            pods[uid] = event["object"]
            if event["type"] == "DELETED":
                del pods[uid]
            self._news.put(dict(pods))

    def _sync_pods(self) -> None:
        """The main loop. While it waits for a plugin, no other pod starts, ends or is freed."""
        due = min([workload.due for workload in self._met.values()] + [time.time() + 60])
        with suppress(queue.Empty):
            news = self._news.get(timeout=max(0, due - time.time()))
            if self._stopped.is_set():
                return
            if isinstance(news, Workload):
                news.due = 0
            else:
                self._take_in(news)
        for workload in self._met.values():
            if workload.due <= time.time() and not self._stopped.is_set():
                self._advance(workload)

    def _take_in(self, pods: Mapping[str, Json]) -> None:
        workloads = self._host.workloads
        for uid in workloads.keys() - pods.keys():
            workloads.pop(uid).end(time.time(), "Failed")
            self._met.pop(uid, None)
        for uid, pod in pods.items():
            workload = workloads.setdefault(uid, Workload(pod))
            if _deleted(pod) and not _deleted(workload.pod):
                workload.due = 0
            workload.pod = pod
            if uid not in self._met and not self._stopped.is_set():
                self._meet(uid, workload)

    def _meet(self, uid: str, workload: Workload) -> None:
        others = self._active()
        self._met[uid] = workload  # List shows a pod while it is being admitted.
        if workload.outcome:
            return
        try:
            holders = [each for each in self._host.workloads.values() if not each.outcome]
            allocate(workload, holders, self._plugins)
            check_fit(workload, others, self._client.get(self._node_path))
        except Rejection as rejection:
            if not self._stopped.is_set():  # Else we cut the call off ourselves.
                self._host.log(f"{pod_path(workload.pod)}: {rejection}")
                workload.end(time.time(), "Failed", reason=rejection.reason, message=str(rejection))
                workload.due = 0
        except OSError:
            del self._met[uid]
            raise
        else:
            grants = {(g.container, g.resource): sorted(g.ids) for g in workload.grants}
            self._host.log(f"{pod_path(workload.pod)}: admitted with {grants}")

    def _advance(self, workload: Workload) -> None:
        """Start or end the pod if it is time, and publish its status."""
        pod, now = workload.pod, time.time()
        if not workload.outcome:
            if _deleted(pod):
                workload.end(now, "Succeeded" if workload.phase(now) == "Running" else "Failed")
            elif workload.killed:
                workload.end(now, "Failed")
            elif workload.runs or (self._has_config_maps(pod) and self._dra.allow(workload)):
                self._start_containers(workload, now)
        if not workload.outcome and workload.completed(now):
            workload.end(now, "Succeeded")
        # The UID keeps us off a new pod of the same name.
        identity = {"uid": pod["metadata"]["uid"]}
        try:
            if workload.outcome:
                self._dra.release(workload, self._active())
            patch = {"metadata": identity, "status": workload.status(now)}
            self._client.patch(f"{pod_path(pod)}/status", patch, strategic=True)
            if _deleted(pod):
                options = {"gracePeriodSeconds": 0, "preconditions": identity}
                self._client.delete(pod_path(pod), options)
        except (ApiError, ConnectionError) as error:
            self._host.log(str(error))
            workload.due = now + RETRY_SECONDS  # If the pod is gone, the watch says so first.
        else:
            workload.due = workload.next_change(now)

    def _start_containers(self, workload: Workload, now: float) -> None:
        while container := workload.next_to_start(now):
            if not self._pre_starts.allow(workload, container["name"]):
                return
            workload.start(container, now)

    def _has_config_maps(self, pod: Json) -> bool:
        root = f"/api/v1/namespaces/{pod['metadata']['namespace']}/configmaps"
        sources = (volume.get("configMap") for volume in pod["spec"].get("volumes", ()))
        return all(
            self._client.get(root, fieldSelector=f"metadata.name={source['name']}")["items"]
            for source in sources
            if source and not source.get("optional")
        )


def _deleted(pod: Json) -> bool:
    return "deletionTimestamp" in pod["metadata"]
