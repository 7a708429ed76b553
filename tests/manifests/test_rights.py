"""What each ServiceAccount may do, by the API server's own answer."""

import pytest

from reslice.model.names import GEOMETRY_CONFIGMAP, NAMESPACE
from reslice.sandbox.client import ApiError, Client
from reslice.sandbox.processes import wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("accounts")]


@pytest.fixture
def client_of(plane, tmp_path):
    return lambda name: Client(plane.client.kubeconfig_for(NAMESPACE, name, tmp_path / name))


def test_the_planner_reads_no_configmap_but_the_geometries(client_of):
    planner, path = client_of("reslice-planner"), f"/api/v1/namespaces/{NAMESPACE}/configmaps"
    selector = f"metadata.name={GEOMETRY_CONFIGMAP}"
    wait_until(lambda: planner.get(path, fieldSelector=selector), "the roles to take effect")
    with pytest.raises(ApiError, match="403"):
        planner.get(path)
    with pytest.raises(ApiError, match="403"):
        planner.get("/api/v1/namespaces/default/configmaps", fieldSelector=selector)


def rights(client, namespace):
    review = client.post(
        "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews", {"spec": {"namespace": namespace}}
    )
    return {
        f"{verb} {resource}"
        for rule in review["status"]["resourceRules"]
        for verb in rule["verbs"]
        for resource in rule["resources"]
        if not resource.startswith("selfsubject")  # Everyone has these.
    }


@pytest.mark.parametrize(
    ("name", "everywhere", "at_home"),
    [
        (
            "reslice-planner",
            "list pods, watch pods, patch pods/status, list nodes, watch nodes, patch nodes, "
            "create events, patch events, list partitionpolicies, watch partitionpolicies, "
            "patch partitionpolicies/status, list namespaces, watch namespaces, "
            "list persistentvolumeclaims, watch persistentvolumeclaims, "
            "list persistentvolumes, watch persistentvolumes, get events, "
            "list storageclasses, watch storageclasses, "
            "list sharingpolicies, watch sharingpolicies, patch sharingpolicies/status, "
            "get pods, patch pods, create pods/eviction, "
            "list poddisruptionbudgets, watch poddisruptionbudgets, "
            "list podgroups, watch podgroups, list queues, watch queues, list jobs, watch jobs, "
            "list priorityclasses, watch priorityclasses, list workloads, watch workloads, "
            "list clusterqueues, watch clusterqueues, list localqueues, watch localqueues, "
            "list resourceflavors, watch resourceflavors, list nodeclaims, watch nodeclaims, "
            "list resourceclaims, watch resourceclaims, list deviceclasses, watch deviceclasses, "
            "list resourceclaimtemplates, watch resourceclaimtemplates, "
            "use securitycontextconstraints",
            "list configmaps, watch configmaps, create leases, get leases, list leases, "
            "watch leases, patch leases",
        ),
        (
            "reslice-agent",
            "get nodes, list nodes, watch nodes, patch nodes, patch nodes/status, "
            "list pods, watch pods, create events, get events, patch events",
            "create pods, delete pods, use securitycontextconstraints",
        ),
    ],
    ids=["planner", "agent"],
)
def test_each_account_has_exactly_its_rights(client_of, name, everywhere, at_home):
    client, everywhere, at_home = client_of(name), everywhere.split(", "), at_home.split(", ")
    wait_until(lambda: rights(client, NAMESPACE) >= {*everywhere, *at_home}, "all of its rights")
    assert rights(client, NAMESPACE) == {*everywhere, *at_home}
    assert rights(client, "default") == {*everywhere}


@pytest.mark.parametrize(
    ("name", "at_home", "everywhere"),
    [
        ("reslice-agent", {"privileged"}, set()),
        ("reslice-planner", {"nonroot-v2", "privileged"}, {"privileged"}),
        ("reslice-webhook", {"nonroot-v2", "privileged"}, {"privileged"}),
        ("default", set(), set()),
    ],
)
def test_each_account_may_use_the_sccs_that_openshift_asks_for(plane, name, at_home, everywhere):
    """The question is that of OpenShift's admission. Whoever removes gates patches any pod."""

    def may_use(scc, namespace):
        what = {"group": "security.openshift.io", "resource": "securitycontextconstraints"}
        spec = {
            "user": f"system:serviceaccount:{NAMESPACE}:{name}",
            "resourceAttributes": what | {"verb": "use", "name": scc, "namespace": namespace},
        }
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return plane.client.post(path, {"spec": spec})["status"]["allowed"]

    def usable(namespace):
        return {scc for scc in ("anyuid", "nonroot-v2", "privileged") if may_use(scc, namespace)}

    wait_until(lambda: usable(NAMESPACE) == at_home, "the roles to take effect")
    assert usable("default") == everywhere
