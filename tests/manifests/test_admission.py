"""The admission policies on a real API server, with the token of a pod, as in production."""

from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from reslice.agent.deviceplugin.placeholder import placeholder_pod
from reslice.model.annotations import encode_spec, encode_status
from reslice.model.names import NAMESPACE, PLACEHOLDER_LABEL
from reslice.sandbox import deployment
from reslice.sandbox.client import ApiError, Client, pod_path
from reslice.sandbox.processes import wait_until
from tests.support.fullest import fullest_spec, fullest_status

pytestmark = pytest.mark.cluster

HOME, OTHER = "admission-home", "admission-other"
NODES = "/api/v1/nodes"
OURS = f"/api/v1/namespaces/{NAMESPACE}"
PODS = f"{OURS}/pods"
EVENTS = "/api/v1/namespaces/default/events"
SLICE = "nvidia.com/mig-1g.10gb"
COUNTS = {"cpu": "8", "example.com/nic": "1", "nvidia.com/gpu": "1"}


def placeholder(node=HOME, *, metadata=(), container=(), **spec):
    pod = placeholder_pod(node, "a-uid", {SLICE: 2}, "any.example/image:1")
    pod["metadata"].update(metadata)
    pod["spec"]["containers"][0].update(container)
    pod["spec"].update(spec)
    return pod


def event(name, kind="Pod", host=HOME):
    about = {"apiVersion": "v1", "kind": kind, "namespace": "default", "name": "admission"}
    return {"metadata": {"name": name}, "involvedObject": about, "source": {"host": host}}


def annotated(values):
    return {"metadata": {"annotations": values}}


@contextmanager
def refused(saying):
    with pytest.raises(ApiError) as refusal:
        yield
    assert refusal.value.status == 403, refusal.value
    assert saying in refusal.value.message.partition("denied request: ")[2]


@pytest.fixture(scope="module")
def agents_pod(plane):
    deployment.install(plane)
    with ExitStack() as stack:
        for name in (HOME, OTHER):
            annotations = {"theirs": "1", "reslice.dev/spec-plan": "1", "reslice.dev/status-x": "1"}
            node = {
                "metadata": {"name": name, "labels": {"pool": "a"}, "annotations": annotations},
                "spec": {"taints": [{"key": "closed", "effect": "NoSchedule"}]},
                "status": {
                    "capacity": COUNTS,
                    "conditions": [{"type": "Ready", "status": "False"}],
                },
            }
            plane.client.post(NODES, node)
            stack.callback(plane.remove_node, name)
        # Pinned as a DaemonSet would pin it.
        spec = {"nodeName": HOME, "affinity": placeholder()["spec"]["affinity"]}
        spec |= {"serviceAccountName": "reslice-agent", "containers": [{"name": "a", "image": "a"}]}
        yield plane.client.post(PODS, {"metadata": {"name": "reslice-agent-1"}, "spec": spec})


@pytest.fixture(scope="module")
def agent(plane, agents_pod):
    pod = {"apiVersion": "v1", "kind": "Pod", "name": agents_pod["metadata"]["name"]}
    path = plane.client.kubeconfig_for(NAMESPACE, "reslice-agent", plane.root / "bound", pod)
    client = Client(path)
    wait_until(lambda: client.get(f"{NODES}/{HOME}"), "the roles to take effect")
    return client


@pytest.fixture
def undo():
    with ExitStack() as stack:
        yield stack.callback


def test_an_agent_writes_its_own_annotations_and_gpu_counts(agent):
    ours = {"reslice.dev/hardware": "{}", "reslice.dev/status-gpu-0": "whole=free"}
    agent.patch(f"{NODES}/{HOME}", annotated(ours | {"reslice.dev/status-x": None}))
    counts = {SLICE: "7", "nvidia.com/gpu": "0"}
    status = {"status": {"capacity": counts, "allocatable": counts}}
    node = agent.patch(f"{NODES}/{HOME}/status", status)

    assert node["metadata"]["annotations"] == ours | {"theirs": "1", "reslice.dev/spec-plan": "1"}
    assert node["status"]["allocatable"] == COUNTS | counts


def test_an_agent_counts_only_the_shared_resources_that_the_planner_named(plane, agent, undo):
    path, key = f"{NODES}/{HOME}", "reslice.dev/spec-shared-resources"

    def counts(name, count="4"):
        return {"status": {"capacity": {name: count}, "allocatable": {name: count}}}

    with refused(f"annotation {key}"):
        agent.patch(f"{path}/status", counts("a.b/shared") | annotated({key: "a.b/shared"}))
    plane.client.patch(path, annotated({key: "a.b/first,a.b/shared,cpu"}))
    undo(plane.client.patch, path, annotated({key: None}))

    for count in ("4", None):
        node = agent.patch(f"{path}/status", counts("a.b/shared", count))
        assert node["status"]["allocatable"].get("a.b/shared") == count
    for name in ("a.b/share", "example.com/nic", "cpu"):
        with refused(f"resource {name}"):
            agent.patch(f"{path}/status", counts(name))


DEPLOY, PAUSED = "nvidia.com/gpu.deploy.", "paused-by-reslice"
CLIENTS = [DEPLOY + name for name in ("dcgm-exporter", "dcgm", "nvsm")]


def labelled(keys, value):
    return {"metadata": {"labels": dict.fromkeys(keys, value)}}


def test_an_agent_pauses_and_restores_the_operators_clients_on_its_own_node(plane, agent, undo):
    for name in (HOME, OTHER):
        plane.client.patch(f"{NODES}/{name}", labelled(CLIENTS, "true"))
        undo(plane.client.patch, f"{NODES}/{name}", labelled(CLIENTS, None))

    for value in (PAUSED, "true"):
        node = agent.patch(f"{NODES}/{HOME}", labelled(CLIENTS, value))
        assert node["metadata"]["labels"] == dict.fromkeys(CLIENTS, value) | {"pool": "a"}
    with refused("only its own Node"):
        agent.patch(f"{NODES}/{OTHER}", labelled(CLIENTS, PAUSED))


@pytest.mark.parametrize("door", ["", "/status"])
@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("dcgm", "true", "false"),
        ("dcgm", "true", None),
        ("dcgm", PAUSED, None),
        ("dcgm", None, "true"),
        ("dcgm", None, PAUSED),
        ("dcgm", "false", "true"),
        ("dcgm", "false", PAUSED),
        ("dcgm", "paused-for-driver-upgrade", "true"),
        ("dcgm-other", "true", PAUSED),
        ("driver", "true", PAUSED),
        ("device-plugin", PAUSED, "true"),
    ],
)
def test_an_agent_makes_no_other_change_to_the_operators_labels(
    plane, agent, undo, door, name, before, after
):
    path, keys = f"{NODES}/{HOME}", [DEPLOY + name]
    plane.client.patch(path, labelled(keys, before))
    undo(plane.client.patch, path, labelled(keys, None))

    with refused(f"label {DEPLOY}{name}"):
        agent.patch(path + door, labelled(keys, after))


def test_an_agent_writes_only_events_about_pods_in_its_own_name(plane, agent, undo):
    agent.post(EVENTS, event("ours"))
    plane.client.post(EVENTS, event("theirs", host=OTHER))
    for name in ("ours", "theirs"):
        undo(plane.client.delete, f"{EVENTS}/{name}")

    agent.patch(f"{EVENTS}/ours", {"count": 2})
    assert agent.get(f"{EVENTS}/ours")["count"] == 2
    with refused("only Events about pods"):
        agent.post(EVENTS, event("node", kind="Node"))
    for host in (OTHER, None):
        with refused(f"source.host is {HOME}"):
            agent.post(EVENTS, event("other", host=host))
    for name, host in (("ours", OTHER), ("theirs", OTHER), ("theirs", HOME)):
        with refused(f"source.host is {HOME}"):
            agent.patch(f"{EVENTS}/{name}", {"count": 3, "source": {"host": host}})


OWNER = {"apiVersion": "v1", "kind": "Node", "name": OTHER, "uid": "a-uid"}
FOREIGN_METADATA = [
    ({"annotations": {"reslice.dev/spec-gpu-0": ""}}, "annotation reslice.dev/spec-gpu-0"),
    ({"annotations": {"reslice.dev/spec-plan": "2"}}, "annotation reslice.dev/spec-plan"),
    ({"annotations": {"reslice.dev/hardware2": ""}}, "annotation reslice.dev/hardware2"),
    ({"annotations": {"x.reslice.dev/status-a": ""}}, "annotation x.reslice.dev/status-a"),
    ({"annotations": {"theirs": None}}, "annotation theirs"),
    ({"annotations": None}, "may not change the annotation"),
    ({"labels": {"pool": "b"}}, "label pool"),
    ({"labels": None}, "label pool"),
    ({"finalizers": ["example.com/stay"]}, "metadata.finalizers"),
    ({"ownerReferences": [OWNER]}, "metadata.ownerReferences"),
]


@pytest.mark.parametrize("door", ["", "/status"])
@pytest.mark.parametrize(("metadata", "saying"), FOREIGN_METADATA)
def test_an_agent_changes_no_other_metadata_of_its_node(agent, door, metadata, saying):
    with refused(saying):
        agent.patch(f"{NODES}/{HOME}{door}", {"metadata": metadata})


@pytest.mark.parametrize(
    ("path", "patch", "saying"),
    [
        (OTHER, annotated({"reslice.dev/status-plan": "1"}), f"of {HOME} may change only its own"),
        (f"{OTHER}/status", {"status": {"capacity": {SLICE: "1"}}}, "only its own Node"),
        (HOME, {"spec": {"taints": None}}, "may not change spec"),
        (HOME, {"spec": {"unschedulable": True}}, "may not change spec"),
        (f"{HOME}/status", {"status": {"capacity": {"cpu": "99"}}}, "resource cpu"),
        (f"{HOME}/status", {"status": {"allocatable": {"example.com/nic": None}}}, "com/nic"),
        (f"{HOME}/status", {"status": {"allocatable": {"nvidia.com/gpu2": "1"}}}, "com/gpu2"),
        (f"{HOME}/status", {"status": {"conditions": None}}, "status.conditions"),
        (f"{HOME}/status", {"status": {"nodeInfo": {"bootID": "new"}}}, "status.nodeInfo"),
        (
            f"{HOME}/status",
            {"status": {"addresses": [{"type": "Hostname", "address": OTHER}]}},
            "status.addresses",
        ),
    ],
)
def test_an_agent_changes_no_other_node_and_no_spec_or_other_status(agent, path, patch, saying):
    with refused(saying):
        agent.patch(f"{NODES}/{path}", patch)


def test_a_huge_node_that_others_keep_changing_stays_within_the_cost_limit(plane, agent, undo):
    path, keys = f"{NODES}/{HOME}", [f"k{number}" for number in range(2000)]

    def filled_with(value):
        many = dict.fromkeys(keys, value)
        counts = {f"example.com/{key}": value and "1" for key in keys[:500]}
        images = value and [{"names": [key * 20]} for key in keys[:1000]]
        status = {"capacity": counts, "allocatable": counts, "images": images}
        return {"metadata": {"labels": many, "annotations": many}, "status": status}

    plane.client.patch(f"{path}/status", filled_with("v"))
    plane.client.patch(path, labelled(CLIENTS, "true"))
    undo(plane.client.patch, path, labelled(CLIENTS, None))
    undo(plane.client.patch, f"{path}/status", filled_with(None))

    agent.patch(path, annotated({"reslice.dev/status-plan": "7"}))
    agent.patch(path, labelled(CLIENTS, PAUSED))
    plane.client.patch(f"{path}/status", {"status": {"nodeInfo": {"bootID": "rebooted"}}})
    node = agent.patch(f"{path}/status", {"status": {"allocatable": {SLICE: "3"}}})

    assert node["status"]["allocatable"][SLICE] == "3"
    with refused("annotation k1999"):
        agent.patch(path, annotated({"k1999": "mine"}))


def test_the_fullest_status_and_spec_leave_64_kib_of_the_node_to_others(plane, agent, undo):
    path = f"{NODES}/{HOME}"
    status = encode_status(fullest_status(16, letter="\N{FIRE}"))
    rest = encode_spec(fullest_spec(16, resting=500)) | {"others": "x" * (64 << 10)}
    before = plane.client.get(path)["metadata"]["annotations"]
    undo(plane.client.patch, path, annotated(dict.fromkeys(status | rest) | before))

    plane.client.patch(path, annotated(rest))
    stored = agent.patch(path, annotated(status))["metadata"]["annotations"]

    assert stored == before | status | rest
    with pytest.raises(ApiError, match="262144 bytes"):
        plane.client.patch(path, annotated({"others": "x" * (128 << 10)}))


def test_a_token_that_names_no_node_can_write_nothing(plane, agent):
    unbound = Client(plane.client.kubeconfig_for(NAMESPACE, "reslice-agent", plane.root / "loose"))
    with refused("names no node"):
        unbound.patch(f"{NODES}/{HOME}", annotated({"reslice.dev/status-plan": "1"}))
    with refused("names no node"):
        unbound.post(PODS, placeholder(), dryRun="All")
    with refused("names no node"):
        unbound.post(EVENTS, event("unbound", host=""), dryRun="All")


def test_an_agent_deletes_its_own_placeholders_and_no_other_pod(plane, agent, agents_pod, undo):
    theirs = plane.client.post(PODS, placeholder(OTHER))
    undo(plane.client.delete, pod_path(theirs), {"gracePeriodSeconds": 0})
    ours = agent.post(PODS, placeholder())

    agent.delete(pod_path(ours))
    with refused("name that Node alone"):
        agent.delete(pod_path(theirs))
    with refused(f"only pods with the label {PLACEHOLDER_LABEL}"):
        agent.delete(pod_path(agents_pod))


@pytest.mark.parametrize(
    "pod",
    [
        placeholder(container={"imagePullPolicy": "Always"}),
        placeholder(container={"resources": {"limits": {"nvidia.com/gpu": 1}}}),
        placeholder(container={"resources": {"limits": {"example.com/gpu-gib": 80, SLICE: 1}}}),
        placeholder(container={"resources": {"limits": {"nvidia.com/mig-none": 1}}}),
        placeholder(nodeSelector={"pool": "a"}),
        placeholder(tolerations=[{"key": SLICE, "operator": "Exists", "effect": "NoSchedule"}]),
    ],
    ids=[
        "AlwaysPullImages",
        "a whole GPU",
        "shares",
        "a resource that no node has",
        "PodNodeSelector",
        "ExtendedResourceToleration",
    ],
)
def test_harmless_variants_of_the_placeholder_are_admitted(agent, pod):
    assert agent.post(PODS, pod, dryRun="All")["spec"]["preemptionPolicy"] == "Never"


def as_openshift_admits(pod, **more):
    """Under restricted-v2. It is the most restrictive SCC that fits, so it wins over privileged."""
    pod["metadata"]["annotations"] = {
        "openshift.io/scc": "restricted-v2",
        "security.openshift.io/validated-scc-subject-type": "serviceaccount",
        "seccomp.security.alpha.kubernetes.io/pod": "runtime/default",
    }
    pod["spec"]["securityContext"] = {
        "fsGroup": 1000680000,
        "seLinuxOptions": {"level": "s0:c26,c15"},
        "seccompProfile": {"type": "RuntimeDefault"},
        **more,
    }
    pod["spec"]["containers"][0]["securityContext"]["runAsUser"] = 1000680000
    return pod


def as_yunikorn_admits(pod, **labels):
    application = f"yunikorn-{NAMESPACE}-autogen"
    labels |= dict.fromkeys(["applicationId", "yunikorn.apache.org/app-id"], application)
    pod["metadata"]["labels"] |= labels
    pod["metadata"].setdefault("annotations", {}).update(
        {"yunikorn.apache.org/user.info": "{}", "yunikorn.apache.org/allow-preemption": "true"}
    )
    pod["spec"]["schedulerName"] = "yunikorn"
    return pod


ON_PLATFORMS = {
    "OpenShift": as_openshift_admits(placeholder()),
    "an SCC with groups": as_openshift_admits(placeholder(), supplementalGroups=[1000680000]),
    "YuniKorn": as_yunikorn_admits(placeholder()),
    "YuniKorn 1.5": as_yunikorn_admits(
        placeholder(), queue="root.default", disableStateAware="true"
    ),
    "both": as_yunikorn_admits(as_openshift_admits(placeholder())),
}


@pytest.mark.parametrize("platform", ON_PLATFORMS)
def test_a_placeholder_is_admitted_with_what_a_platform_adds(agent, platform):
    created = agent.post(PODS, ON_PLATFORMS[platform])

    assert agent.delete(pod_path(created))["metadata"]["deletionTimestamp"]


def test_an_agent_of_the_first_release_creates_and_deletes_its_placeholder(agent):
    (released,) = deployment.objects_in(Path(__file__).parent / "released-placeholder.yaml")

    deleted = agent.delete(pod_path(agent.post(PODS, released)))

    assert deleted["metadata"]["deletionTimestamp"]


def test_a_placeholder_is_admitted_with_the_defaults_of_a_limit_range(plane, agent, undo):
    limits = [{"type": "Container", "default": {"cpu": "1", "memory": "1Gi"}}]
    body = {"metadata": {"name": "defaults"}, "spec": {"limits": limits}}
    plane.client.post(f"{OURS}/limitranges", body)

    def is_defaulted():
        return "annotations" in agent.post(PODS, placeholder(), dryRun="All")["metadata"]

    undo(wait_until, lambda: not is_defaulted(), "the LimitRange to be forgotten")
    undo(plane.client.delete, f"{OURS}/limitranges/defaults")
    assert wait_until(is_defaulted, "a placeholder with defaults", timeout=10)


BOX = {"name": "second", "image": "any"}
VOLUME = placeholder()["spec"]["volumes"][0]
CONTEXT = placeholder()["spec"]["containers"][0]["securityContext"]
PIN = placeholder()["spec"]["affinity"]
REPELS = {
    "podAntiAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "zone"}],
    }
}
SECRET = {"name": "private"}
ROOT = {"privileged": True, "allowPrivilegeEscalation": True}
FORBIDDEN_PODS = [
    (placeholder(affinity=placeholder(OTHER)["spec"]["affinity"]), "that Node alone"),
    (placeholder(affinity=None), "that Node alone"),
    (placeholder(affinity=PIN | REPELS), "that Node alone"),
    (placeholder(metadata={"ownerReferences": [OWNER]}), "that Node alone"),
    (
        placeholder(metadata={"ownerReferences": [OWNER | {"name": HOME, "controller": True}]}),
        "that Node alone",
    ),
    (placeholder(metadata={"labels": None}), "with the label"),
    (placeholder(metadata={"labels": {PLACEHOLDER_LABEL: "a", "app": "b"}}), "have label app"),
    (placeholder(metadata={"annotations": {"inject": "yes"}}), "have annotation inject"),
    (placeholder(metadata={"finalizers": ["example.com/stay"]}), "metadata.finalizers"),
    (placeholder(metadata={"name": "reslice-planner-0"}), "name starts with"),
    (placeholder(nodeName=OTHER), "spec.nodeName"),
    (placeholder(hostPID=True), "spec.hostPID"),
    (placeholder(hostNetwork=True), "spec.hostNetwork"),
    (placeholder(initContainers=[BOX]), "spec.initContainers"),
    (placeholder(resourceClaims=[{"name": "a", "resourceClaimName": "a"}]), "spec.resourceClaims"),
    (placeholder(securityContext={"runAsUser": 0}), "spec.securityContext.runAsUser"),
    (placeholder(imagePullSecrets=[SECRET]), "pull secret private"),
    (placeholder(serviceAccountName="reslice-planner"), "ServiceAccount default"),
    (placeholder(automountServiceAccountToken=True), "no token"),
    (placeholder(automountServiceAccountToken=None), "no token"),
    (placeholder(priorityClassName="system-node-critical"), "preempts no pod"),
    (placeholder(restartPolicy="Always"), "never restarted"),
    (placeholder(terminationGracePeriodSeconds=86400), "within 30 s"),
    (placeholder(containers=[*placeholder()["spec"]["containers"], BOX]), "one container"),
    (placeholder(volumes=[VOLUME, {"name": "host", "hostPath": {"path": "/"}}]), "mounts only"),
    (placeholder(volumes=[{"name": "absent", "secret": {"secretName": "a"}}]), "mounts only"),
    (placeholder(volumes=[VOLUME | {"configMap": {"name": "reslice-geometries"}}]), "mounts only"),
    (
        placeholder(volumes=[VOLUME | {"configMap": VOLUME["configMap"] | {"optional": True}}]),
        "cannot start",
    ),
    (placeholder(container={"volumeMounts": None}), "cannot start"),
    (placeholder(container={"command": ["sh"]}), "container.command"),
    (placeholder(container={"envFrom": [{"secretRef": SECRET}]}), "container.envFrom"),
    (placeholder(container={"env": [{"name": "A", "value": "b"}]}), "container.env"),
    (placeholder(container={"ports": [{"containerPort": 1, "hostPort": 1}]}), "container.ports"),
    (placeholder(container={"securityContext": CONTEXT | ROOT}), "unprivileged"),
    (placeholder(container={"securityContext": None}), "unprivileged"),
    (placeholder(container={"securityContext": CONTEXT | {"runAsUser": 0}}), "unprivileged"),
    (placeholder(securityContext={"seccompProfile": {"type": "Unconfined"}}), "unprivileged"),
    (placeholder(securityContext={"seLinuxOptions": {"type": "spc_t"}}), "seLinuxOptions.type"),
    (
        placeholder(container={"securityContext": CONTEXT | {"runAsGroup": 0}}),
        "container.securityContext.runAsGroup",
    ),
    (placeholder(container={"resources": {}}), "asks for GPUs, slices or shares"),
    (placeholder(container={"resources": {"limits": {"cpu": 8}}}), "asks for GPUs"),
    (
        placeholder(container={"resources": {"limits": {SLICE: 1, "a.kubernetes.io/nic": 1}}}),
        "resource a.kubernetes.io/nic",
    ),
    (
        placeholder(container={"resources": {"limits": {SLICE: 1, "cpu": 1, "hugepages-2Mi": 0}}}),
        "resource hugepages-2Mi",
    ),
]


@pytest.mark.parametrize(("pod", "saying"), FORBIDDEN_PODS, ids=[s for _, s in FORBIDDEN_PODS])
def test_an_agent_creates_no_pod_of_another_shape(agent, pod, saying):
    with refused(saying):
        agent.post(PODS, pod, dryRun="All")


def test_an_agent_creates_no_pod_in_another_namespace(agent):
    pod = placeholder(metadata={"namespace": "default"})
    with pytest.raises(ApiError, match=r'403 .* cannot create resource "pods"'):
        agent.post("/api/v1/namespaces/default/pods", pod, dryRun="All")


@pytest.mark.usefixtures("agent")
def test_not_even_an_administrator_creates_the_missing_configmap(plane):
    missing = {"metadata": {"name": VOLUME["configMap"]["name"]}}
    with refused("missing on purpose"):
        plane.client.post(f"{OURS}/configmaps", missing)
    plane.client.post(f"{OURS}/configmaps", {"metadata": {"name": "another"}}, dryRun="All")
    plane.client.post("/api/v1/namespaces/default/configmaps", missing, dryRun="All")
