"""The commands of docs/install.md, from installing to NVIDIA's plugin serving again."""

import pytest

from reslice.model.names import GATE, NAMESPACE
from reslice.sandbox.processes import wait_until
from tests.manifests.site import documented
from tests.support.helm import rendered
from tests.support.stage import CONFIGMAP, POLICIES
from tests.support.tinyplugin import TinyPlugin

pytestmark = pytest.mark.cluster

SLICE, OURS, KUEUES = "nvidia.com/mig-2g.20gb", {"name": GATE}, {"name": "kueue.x-k8s.io/admission"}
PLUGIN_LABEL = "nvidia.com/gpu.deploy.device-plugin"
TABLE = "- {models: [A30], allowedGeometries: [{1g.6gb: 4}]}"


def gates(stage):
    pods = stage.client.get(stage.pods_path)["items"]
    return {p["metadata"]["name"]: it for p in pods if (it := p["spec"].get("schedulingGates"))}


def settings(client):
    return [it["spec"] for it in client.get(POLICIES)["items"]], client.get(CONFIGMAP)["data"]


@pytest.mark.parametrize("tool", ["kubectl", "helm"])
def test_removal_leaves_pods_running_and_the_idle_slice_to_nvidias_plugin(site, tool):
    stage, client = site.stage, site.client
    with (site.clone / "manifests/kustomization.yaml").open("a") as file:
        file.write("components: [webhook]\n")
    install = documented({"kubectl": "4. Apply", "helm": "With Helm"}[tool])[0]
    first, *ways, rest, last = documented("Removal")
    (uninstall,) = (way for way in ways if way.startswith(tool))
    site.shell(install)
    node = site.start("2g.20gb@0", "2g.20gb@2", "2g.20gb@4")
    node.patch({"metadata": {"labels": {PLUGIN_LABEL: "false"}}})
    stage.policy(ordered=True)
    stage.table(TABLE)
    stage.await_admission({SLICE: 1})
    for name in ("one", "two"):
        stage.run(name, "2g.20gb")
    held = {name: node.devices(name) for name in ("one", "two")}
    (idle,) = set(node.machine.instances(0).values()) - {*held["one"], *held["two"]}
    before = settings(client)

    site.shell(install)  # An update.
    assert settings(client) == before
    # Without another gate, the planner would clear the idle slice away for these.
    stage.submit("early", "7g.80gb", schedulingGates=[KUEUES])
    assert gates(stage) == {"early": [KUEUES, OURS]}
    release, _, others = first.partition("\n")
    assert release == "reslice release"
    site.shell(release)
    stage.submit("late", "7g.80gb", schedulingGates=[KUEUES])
    assert gates(stage) == {"early": [KUEUES], "late": [KUEUES, OURS]}
    site.shell(others)
    site.shell(uninstall)
    site.stop()
    if tool == "helm":
        assert settings(client) == before
    site.shell(rest)

    assert gates(stage) == {"early": [KUEUES], "late": [KUEUES]}
    assert [it for it in rendered({"webhook": {"enabled": True}}) if site.live(it)] == []
    assert client.get(f"/api/v1/namespaces/{NAMESPACE}/pods")["items"] == []
    stage.submit("after", "2g.20gb")
    (verdict,) = wait_until(lambda: stage.pod("after")["status"].get("conditions"), "the scheduler")
    assert "node(s) were unschedulable" in verdict["message"]
    plugin = TinyPlugin(node.kubelet.kubelet_dir / "device-plugins", SLICE)
    stage.stack.callback(plugin.stop)
    plugin.register()
    plugin.send(node.machine.instances(0).values())
    wait_until(lambda: len(node.offered()) == 3, "the plugin's slices")
    site.shell(last)
    stage.submit("cpu")

    stage.await_running("one", "two", "after", "cpu")
    assert plugin.allocations == [{idle}]
    assert {name: node.devices(name) for name in held} == held
    assert node.machine.changes() == []
    left = client.get(f"/api/v1/nodes/{node.name}")
    assert left["metadata"]["labels"][PLUGIN_LABEL] == "true"
    assert not left["spec"].keys() & {"taints", "unschedulable"}
    assert [key for key in left["metadata"].get("annotations", ()) if "reslice" in key] == []
    for body in (left, *client.get(stage.pods_path)["items"]):
        assert "finalizers" not in body["metadata"]
