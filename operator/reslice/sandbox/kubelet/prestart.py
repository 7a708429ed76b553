"""PreStartContainer: a plugin's say on when a container starts. It holds up no other pod."""

import threading
from collections.abc import Callable

import grpc

from reslice.kube.protos import deviceplugin_pb2 as api
from reslice.sandbox.kubelet.devicemanager import Grant
from reslice.sandbox.kubelet.plugins import Plugins
from reslice.sandbox.kubelet.workloads import Workload

DEADLINE_SECONDS = 30
RETRY_SECONDS = 1  # The real one takes up to 15 s.


class PreStarts:
    def __init__(
        self,
        plugins: Plugins,
        stopped: threading.Event,
        wake: Callable[[Workload], None],
        log: Callable[[str], None],
    ) -> None:
        self._plugins = plugins
        self._stopped = stopped
        self._wake = wake
        self._log = log
        self._consents: dict[tuple[str, str], threading.Event] = {}

    def allow(self, workload: Workload, container: str) -> bool:
        """Whether the container may start now. If not, `wake` is called once it may."""
        grants = [
            grant
            for grant in workload.grants
            if grant.container == container
            and self._plugins.connection(grant.resource).requires_pre_start
        ]
        if not grants:
            return True
        key = workload.pod["metadata"]["uid"], container
        if key not in self._consents:
            consent = self._consents[key] = threading.Event()
            threading.Thread(
                target=self._ask, args=(workload, grants, consent), daemon=True
            ).start()
        return self._consents[key].is_set()

    def _ask(self, workload: Workload, grants: list[Grant], consent: threading.Event) -> None:
        while not (workload.outcome or self._stopped.is_set()):
            try:
                for grant in grants:
                    request = api.PreStartContainerRequest(devices_ids=grant.ids)
                    stub = self._plugins.connection(grant.resource).stub
                    stub.PreStartContainer(request, timeout=DEADLINE_SECONDS)
            except (grpc.RpcError, ValueError) as error:  # ValueError: the plugin is gone.
                cause = error.details() if isinstance(error, grpc.Call) else error
                self._log(f"{workload.pod['metadata']['name']}: PreStartContainer failed: {cause}")
                self._stopped.wait(RETRY_SECONDS)
            else:
                consent.set()
                self._wake(workload)
                return
