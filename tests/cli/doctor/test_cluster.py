"""From the GPU Operator to reslice on a real API server, by pasting what the doctor prints."""

import re
import shutil
import socket
from contextlib import ExitStack

import pytest

from reslice.cli.doctor.agents import selects_node
from reslice.sandbox import deployment
from reslice.sandbox.client import pod_path, write_kubeconfig
from reslice.sandbox.controlplane import HOST, control_plane, reserve_port
from reslice.sandbox.observer import slice_pod
from reslice.sandbox.processes import wait_until
from tests.cli.doctor import neighbours
from tests.cli.doctor.patient import findings, paste
from tests.cli.saved import run
from tools import ROOT

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
AGENTS = "/apis/apps/v1/namespaces/reslice-system/daemonsets/reslice-agent"
HELM_PLUGIN = "/apis/apps/v1/namespaces/default/daemonsets/plugin"
SCALED = {"k8s.amazonaws.com/accelerator": "nvidia-h100"}
KARPENTER = {"karpenter.sh/nodepool": "gpu", "node.kubernetes.io/instance-type": "p5.48xlarge"}
OVERLAYS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "nodeoverlays.karpenter.sh"},
    "spec": {
        "group": "karpenter.sh",
        "scope": "Cluster",
        "names": {"plural": "nodeoverlays", "kind": "NodeOverlay"},
        "versions": [
            {
                "name": "v1alpha1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}


class Patient:
    def __init__(self, plane):
        self.plane, self.client = plane, plane.client
        self.kubeconfig = shutil.copy(plane.kubeconfig, plane.root / "it's $(my) config")

    def findings(self):
        return findings(self.kubeconfig)

    def cure(self, *codes):
        before = self.findings()
        for code in codes:
            paste(self.plane, before[code]["fix"])
        self._remove_unwanted_daemons()
        wait_until(lambda: self.findings().keys().isdisjoint(codes), f"{codes} to be cured")
        return before

    def add_node(self, name, labels):
        status = {"nodeInfo": {"containerRuntimeVersion": "containerd://1.6.20"}}
        body = {"metadata": {"name": name, "labels": labels}, "status": status}
        self.client.post("/api/v1/nodes", body)

    def add_pod(self, pod):
        self.client.post(pod_path(pod).rpartition("/")[0], pod)

    def _remove_unwanted_daemons(self):
        """As the DaemonSet controller would."""
        labels = {
            node["metadata"]["name"]: node["metadata"]["labels"]
            for node in self.client.get("/api/v1/nodes")["items"]
        }
        for pod in self.client.get("/api/v1/pods", fieldSelector="spec.nodeName!=")["items"]:
            spec = pod["spec"]
            if pod["metadata"]["labels"]["app"] == "plugin":
                spec = self.client.get(HELM_PLUGIN)["spec"]["template"]["spec"]
            if not selects_node(spec, labels[pod["spec"]["nodeName"]]):
                self.client.delete(pod_path(pod), gracePeriodSeconds=0)

    def writes(self):
        """All requests that could store something, but for the control plane's own."""
        pattern = r'^apiserver_request_total{.*dry_run="".*resource="(\w+)".*verb="(\w+)".*} (\d+)$'
        return {
            (resource, verb, count)
            for resource, verb, count in re.findall(pattern, self.client.get("/metrics"), re.M)
            if verb not in ("GET", "LIST", "WATCH")
            and not resource.endswith(("reviews", "leases", "events"))
        }


def under_the_gpu_operator(patient):
    patient.plane.create_namespace("gpu-operator")
    for number in range(9):
        name = f"single-{number}"
        patient.add_node(name, neighbours.SINGLE | SCALED)
        patient.add_pod(neighbours.operators_plugin(name, "volume-mounts"))
        patient.add_pod(neighbours.mig_manager(name))
    patient.add_pod(neighbours.daemon("nvidia-driver-daemonset", "single-0"))
    product = {"nvidia.com/gpu.product": "NVIDIA-A30", "nvidia.com/gpu.count": "2"}
    patient.add_node("helm", product | KARPENTER)
    pod = neighbours.daemon(
        "plugin", "helm", "default", neighbours.PLUGIN_IMAGE, volumes=neighbours.SOCKETS
    )
    patient.add_pod(pod)
    labels = pod["metadata"]["labels"]
    template = {"metadata": {"labels": labels}, "spec": pod["spec"] | {"nodeName": None}}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    about = {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "plugin"}}
    status = {"name": "cluster-autoscaler-status", "namespace": "kube-system"}
    autoscaler = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": status}
    patient.client.apply([about | {"spec": spec}, autoscaler, OVERLAYS])


@pytest.fixture(scope="module")
def patient(binaries):
    with control_plane(binaries) as plane:
        patient = Patient(plane)
        under_the_gpu_operator(patient)
        yield patient


@pytest.fixture(scope="module")
def before_installing(patient):
    """What an administrator and a stranger are told. Afterwards reslice is installed."""
    stranger = patient.client.kubeconfig_for("default", "default", patient.plane.root / "stranger")
    told = {"stranger": findings(stranger), "administrator": patient.cure("NotInstalled")}
    return stranger, told


@pytest.mark.cluster
def test_before_installing_it_tells_what_lies_ahead(before_installing):
    _, told = before_installing

    assert [f"{it['severity']} {code}" for code, it in told["administrator"].items()] == [
        *("warning DriverNotReady", "note NotInstalled"),
        *(
            "warning OtherMigManager",
            "warning SingleStrategy",
            "note NoPolicy",
            "warning OtherPlugin",
            "warning SingleStrategyLabels",
        ),
        *("warning AutoscalerSeesUnready", "warning KarpenterBlindToSlices"),
    ]
    assert list(told["stranger"]) == ["CallerLacksRights", "CannotInstall", "NotInstalled"]
    assert told["stranger"]["CallerLacksRights"]["severity"] == "blocker"


@pytest.mark.cluster
def test_a_stranger_can_be_given_the_rights_and_nothing_is_written(patient, before_installing):
    stranger, _ = before_installing

    def is_content():
        if lack := findings(stranger).get("CallerLacksRights"):
            paste(patient.plane, lack["fix"], patient.plane.kubeconfig)
        return not lack

    wait_until(is_content, "the stranger to have all rights")

    before = patient.writes()
    assert findings(stranger).keys() == patient.findings().keys()
    assert patient.writes() == before


@pytest.mark.cluster
def test_the_printed_fixes_take_the_nodes_over(patient, before_installing):
    pinned = "RESLICE_HOST_DRIVER_ROOT=/ RESLICE_DEVICE_LIST_STRATEGY=cdi-cri"
    setting = f"kubectl -n reslice-system set env daemonset/reslice-agent {pinned}"
    paste(patient.plane, [setting], patient.plane.kubeconfig)
    patient.cure("WrongDriverRoot")
    patient.cure("RuntimeLacksCdi")
    patient.cure("DeviceListDiffers", "AgentNotScheduled")
    assert patient.client.get(AGENTS)["metadata"]["generation"] == 5

    # All at once, from the text for people.
    text = run("doctor", "--kubeconfig", patient.kubeconfig).stdout
    fixes = re.findall(r"^  Fix:\n(.*?)\n\n", text, re.MULTILINE | re.DOTALL)
    paste(patient.plane, fixes)
    patient._remove_unwanted_daemons()

    left = patient.findings()
    assert left.pop("SingleStrategyLabels")["message"].endswith("to mixed.")
    # No pod runs here.
    assert left.keys() == {"PlannerDown", "WebhookDown", "AgentMissing", "DriverNotReady"}
    paste(patient.plane, left["PlannerDown"]["look"] + left["AgentMissing"]["look"])
    (overlay,) = patient.client.get("/apis/karpenter.sh/v1alpha1/nodeoverlays")["items"]
    one_layout = {"mig-1g.6gb": "2", "mig-2g.12gb": "1", "mig-4g.24gb": "1"}
    assert overlay["spec"]["capacity"] == {f"nvidia.com/{k}": n for k, n in one_layout.items()}


@pytest.mark.cluster
def test_the_printed_fixes_repair_an_installation(patient, before_installing):
    client = patient.client
    about = {"apiVersion": "reslice.dev/v1alpha1", "kind": "PartitionPolicy"}
    client.apply([about | {"metadata": {"name": "queue"}, "spec": {"ordered": True}}])
    versions = client.get(f"{CRDS}/partitionpolicies.reslice.dev")["spec"]["versions"]
    del versions[0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["eviction"]
    client.patch(f"{CRDS}/partitionpolicies.reslice.dev", {"spec": {"versions": versions}})
    client.delete(f"{CRDS}/sharingpolicies.reslice.dev")
    role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/reslice-planner"
    rules = [rule for rule in client.get(role)["rules"] if rule["verbs"] != ["get", "patch"]]
    client.patch(role, {"rules": rules})
    client.delete("/apis/scheduling.k8s.io/v1/priorityclasses/reslice-placeholder")
    paste(patient.plane, [f"kubectl delete -k {ROOT}/manifests/webhook"], patient.kubeconfig)
    gated = slice_pod("gated", {"1g.10gb": 1})
    gated["spec"]["schedulingGates"] = [{"name": "reslice.dev/placement"}]
    client.post("/api/v1/namespaces/default/pods", gated)
    codes = {"CrdOutdated", "CrdMissing", "AccountLacksRights", "PriorityClassMissing"}
    codes |= {"PodsStranded", "OrderedWithoutWebhook"}
    wait_until(lambda: codes <= patient.findings().keys(), "the damage to show")

    told = patient.cure(*codes)

    assert told["AccountLacksRights"]["message"].endswith("may not get pods, patch pods.")
    assert "refuses spec.eviction, " in told["CrdOutdated"]["message"]
    assert {"PlannerDown", "WebhookDown"} <= patient.findings().keys()
    with deployment.planner(patient.plane):
        wait_until(lambda: "PlannerDown" not in patient.findings(), "the planner's Lease")


@pytest.mark.cluster
def test_a_webhook_that_the_api_server_cannot_reach_is_found(patient, before_installing):
    with ExitStack() as stack:
        address = f"{HOST}:{reserve_port(stack)}"
        deployment.remove_webhook(patient.plane)
        deployment.install_webhook(patient.plane, address)
        stack.callback(deployment.remove_webhook, patient.plane)
        assert "WebhookUnreachable" in patient.findings()

        with deployment.webhook(patient.plane, address):
            wait_until(lambda: deployment.webhook_answers(patient.plane), "the webhook")
            assert [code for code in patient.findings() if "Webhook" in code] == []


@pytest.mark.cluster
def test_a_halted_rollout_and_a_left_pause_are_read_from_the_api(patient, before_installing):
    client, paused = patient.client, {"nvidia.com/gpu.deploy.dcgm": "paused-by-reslice"}
    client.patch("/api/v1/nodes/single-1", {"metadata": {"labels": paused}})
    ended = {"terminated": {"exitCode": 1, "reason": "Error"}}
    old = neighbours.ours("agent", "single-0")
    new = neighbours.ours("agent", "single-0", ready=False, restartCount=1, lastState=ended)
    new["metadata"]["name"] = "new"
    for pod in old, new:
        pod["metadata"]["labels"]["app"] = pod["spec"]["containers"][0]["name"] = "agent"
        pod["spec"]["serviceAccountName"] = "reslice-agent"
        patient.add_pod(pod)
        client.patch(f"{pod_path(pod)}/status", {"status": pod["status"]})
    about = {"kind": "Pod", "namespace": "reslice-system", "name": "new"}
    event = {"type": "Warning", "reason": "Unhealthy", "message": "Startup probe failed: 500"}
    event |= {"metadata": {"name": "new.1"}, "involvedObject": about}
    client.post("/api/v1/namespaces/reslice-system/events", event)

    halted = patient.cure("LeftPaused")["RolloutHalted"]

    assert (halted["severity"], halted["nodes"]) == ("blocker", ["single-0"])
    assert "restarted 1 time, last after exit code 1 (Error)" in halted["message"]
    assert "An Event of pod new says: Startup probe failed: 500." in halted["message"]
    for pod in old, new:
        client.delete(pod_path(pod), gracePeriodSeconds=0)


def test_a_cluster_that_cannot_be_found_or_reached_is_one_line(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        server = f"http://127.0.0.1:{unused.getsockname()[1]}"
        silent = run("doctor", "--kubeconfig", write_kubeconfig(tmp_path / "k", server, "", "t"))
    nowhere = run("doctor")

    assert (silent.exit_code, silent.stderr.count("\n")) == (1, 1)
    assert f"cannot reach the cluster at {server}" in silent.stderr
    assert (nowhere.exit_code, "--local" in nowhere.stderr) == (2, True)
