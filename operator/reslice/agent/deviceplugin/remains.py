"""What a device plugin has left on a node that is now to be served through DRA.

The two share no accounting, so DRA must wait until the kubelet has let go of the plugin's devices.
"""

from reslice.agent.cluster import Cluster, View
from reslice.agent.deviceplugin.kubelet import Kubelet
from reslice.agent.deviceplugin.other_plugins import is_gpu_resource, live_sockets, other_plugin
from reslice.agent.state.node import NodeState
from reslice.model.text import listed, printable


class Remains:
    def __init__(self, cluster: Cluster, kubelet: Kubelet) -> None:
        self._cluster, self._kubelet = cluster, kubelet

    async def clear(self, view: View, state: NodeState) -> str | None:
        """Takes the plugin's counts off the Node, or says why it is too early for that."""
        if running := other_plugin(live_sockets(self._kubelet.plugin_dir), {}, (), view.raw_pods):
            return running
        counted = sorted(filter(is_gpu_resource, {*view.node.capacity, *view.node.allocatable}))
        registered = sorted(filter(is_gpu_resource, self._kubelet.registered()))
        if not (counted or registered):
            return None
        uuids = {uuid for device in state.devices for uuid in device.uuids}
        holdings = await self._kubelet.holdings()
        if pods := sorted(
            {h.pod for h in holdings if h.uuid in uuids or is_gpu_resource(h.resource)}
        ):
            return printable(f"a device plugin has given devices to {listed(pods, 3)}")
        # Until then, it would fail a pod that the scheduler has served through DRA.
        if registered:
            return (
                f"the kubelet still expects {listed(registered, 2)} from a device plugin, "
                "for 5 minutes from that plugin's end"
            )
        # Before Kubernetes 1.35, even a count of 0 keeps the scheduler from trying DRA.
        await self._cluster.set_counts(dict.fromkeys(counted), dict.fromkeys(counted))
        return None
