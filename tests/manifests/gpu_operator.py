"""As much of NVIDIA's GPU Operator as a move to reslice meets: labels, DaemonSets and a plugin."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Event

from reslice.model.profiles import resource_of
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.cli.doctor import neighbours
from tests.support.tinyplugin import TinyPlugin

PLUGIN, MIG_MANAGER = "nvidia-device-plugin-daemonset", "nvidia-mig-manager"
_LABELS = neighbours.OPERATOR | {
    "nvidia.com/mig.strategy": "mixed",
    "nvidia.com/mig.config": "static",
}


def daemon_set(pod, **placement):
    """The DaemonSet that owns one of the pods in `neighbours`."""
    about, labels = pod["metadata"], pod["metadata"]["labels"]
    spec = {key: value for key, value in pod["spec"].items() if key != "nodeName"} | placement
    return {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"namespace": about["namespace"], "name": about["ownerReferences"][0]["name"]},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": spec},
        },
    }


class GpuOperator:
    def __init__(self, site):
        self._site = site
        driver = neighbours.daemon("nvidia-driver-daemonset", "")
        plugin = neighbours.operators_plugin("", "cdi-annotations,cdi-cri")
        site.run_daemon_sets(*map(daemon_set, (driver, plugin, neighbours.mig_manager(""))))

    def add_node(self, *layout):
        """An H100 with this layout, which is on offer whenever the node has the plugin's pod."""
        stage, ended = self._site.stage, Event()
        node = stage.add_node(SimulatedGpu("H100-80GB-SXM", instances=list(layout)), start=False)
        node.patch({"metadata": {"labels": _LABELS}})
        thread = stage.stack.enter_context(ThreadPoolExecutor(1))
        stage.stack.callback(thread.submit(self._follow_the_pod, node, ended).result)
        stage.stack.callback(ended.set)
        wait_until(lambda: sum(node.allocatable().values()) == len(layout), "the plugin's slices")
        return node

    def _follow_the_pod(self, node, ended):
        def wait_while(has_pod):
            while (PLUGIN in self._site.daemons_on(node)) == has_pod and not ended.wait(0.1):
                pass

        while not ended.is_set():
            wait_while(has_pod=False)
            with _offering_every_slice(node):
                wait_while(has_pod=True)


@contextmanager
def _offering_every_slice(node):
    uuids = defaultdict(list)
    for instance, uuid in node.machine.instances(0).items():
        uuids[resource_of(instance.partition("@")[0])].append(uuid)
    with ExitStack() as stack:
        for resource, ids in uuids.items():
            plugin = TinyPlugin(node.kubelet.kubelet_dir / "device-plugins", resource)
            stack.callback(plugin.stop)
            plugin.register()
            plugin.send(ids)
        yield
