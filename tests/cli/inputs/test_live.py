"""`plan` and `explain` against a real API server on which reslice is not installed."""

import json
import socket

import pytest
import yaml

from reslice.cli.inputs.cluster import load
from reslice.sandbox import deployment
from reslice.sandbox.controlplane import control_plane
from reslice.sandbox.observer import slice_pod
from tests.cli.saved import as_json, complaint, node, policy, run, sharing
from tests.support.storage import mounting

PODS = "/api/v1/namespaces/default/pods"
RBAC = "rbac.authorization.k8s.io"


def account(plane, name, *resources):
    """The kubeconfig of someone who may list these resources and do nothing else."""
    about = {"apiVersion": f"{RBAC}/v1", "metadata": {"name": name}}
    rule = {"apiGroups": [""], "resources": resources, "verbs": ["list"]}
    binding = {
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "ServiceAccount", "namespace": "default", "name": name}],
    }
    plane.client.apply(
        [
            about | {"kind": "ServiceAccount", "apiVersion": "v1"},
            about | {"kind": "ClusterRole", "rules": [rule]},
            about | {"kind": "ClusterRoleBinding", **binding},
        ]
    )
    return plane.client.kubeconfig_for("default", name, plane.root / f"{name}.kubeconfig")


@pytest.mark.cluster
def test_a_live_cluster_is_planned_with_the_callers_rights(binaries):
    with control_plane(binaries) as plane:
        admin = ("--kubeconfig", plane.kubeconfig, "--context", "reslice-sandbox")
        reader, stranger = account(plane, "a", "nodes", "pods"), account(plane, "b", "nodes")
        offered = {"pods": "9", "cpu": "9", "memory": "9Gi", "nvidia.com/mig-1g.10gb": "7"}
        plane.client.post("/api/v1/nodes", node("n1", count=1, allocatable=offered))
        for name in ("train", "done"):
            plane.client.post(PODS, slice_pod(name, {"7g.80gb": 1}))
        plane.client.patch(f"{PODS}/done/status", {"status": {"phase": "Failed"}})

        plan = as_json("plan", *admin)
        assert [placed["pod"] for placed in plan["placements"]] == ["default/train"]
        assert plan["estimated"] == ["n1"]
        assert plan["warnings"] == [
            "No PartitionPolicy was found, so every GPU node counts as managed."
        ]
        assert as_json("explain", "done", *admin)["state"] == "Finished"

        stuck = slice_pod("stuck", {"1g.10gb": 1})
        plane.client.post(PODS, stuck | {"spec": stuck["spec"] | mounting("data")})
        assert "does not exist" in as_json("explain", "stuck", *admin)["message"]
        assert "does not exist" not in str(as_json("explain", "stuck", "--kubeconfig", reader))
        plane.client.delete(f"{PODS}/stuck")

        limited = as_json("plan", "--kubeconfig", reader)
        assert limited["changes"] == plan["changes"]
        assert "You may not read /apis/reslice.dev" in str(limited["warnings"])
        refused = run("plan", "--kubeconfig", stranger)
        assert refused.exit_code == 1
        assert "pods is forbidden" in refused.stderr
        lesser = yaml.safe_load(plane.kubeconfig.read_text())
        lesser["users"][0]["user"] |= {"as": "guest", "as-groups": ["guests"]}
        stranger.write_text(json.dumps(lesser))
        assert 'User "guest" cannot list' in run("plan", "--kubeconfig", stranger).stderr

        deployment.install(plane)
        plane.client.apply([policy(dryRun=True) | {"apiVersion": "reslice.dev/v1alpha1"}])
        table = {"data": {"t.yaml": "- models: [H100-80GB-HBM3]\n  allowedGeometries: []"}}
        configmap = "/api/v1/namespaces/reslice-system/configmaps/reslice-geometries"
        assert as_json("explain", "train", *admin)["reason"] == "DryRun"
        plane.client.patch(configmap, table)
        assert as_json("explain", "train", *admin)["reason"] == "GeometryForbids"
        plane.client.apply([sharing(replicas=2) | {"apiVersion": "reslice.dev/v1alpha1"}])
        (found,) = load(None, plane.kubeconfig, None, "Keep").snapshot.sharing
        assert (found.name, found.spec.replicas) == ("shared", 2)


@pytest.fixture
def kubeconfig(tmp_path):
    """Of a port of ours on which nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = f"https://127.0.0.1:{closed.getsockname()[1]}"
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": server}}],
            "users": [{"name": "u", "user": {"token": "t"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        yield tmp_path / "kubeconfig"


def test_a_cluster_that_does_not_answer_is_named(kubeconfig):
    done = run("plan", "--kubeconfig", kubeconfig)

    assert done.exit_code == 1
    assert "cannot reach the cluster at https://127.0.0.1:" in done.stderr


def test_an_unknown_context_or_a_garbled_kubeconfig_is_bad_input(kubeconfig):
    assert "elsewhere" in complaint("plan", "--kubeconfig", kubeconfig, "--context", "elsewhere")
    kubeconfig.write_text("token: [secret")
    said = complaint("plan", "--kubeconfig", kubeconfig)
    assert str(kubeconfig) in said
    assert "secret" not in said
