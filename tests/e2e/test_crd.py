"""What `kubectl` makes of the CRDs."""

import pytest

from reslice.kube.api import SHARING_POLICIES
from reslice.model.data import data_folder
from reslice.model.policies import parse_policy
from reslice.model.sharing import parse_sharing
from reslice.sandbox import deployment
from reslice.sandbox.client import ApiError
from reslice.sandbox.processes import wait_until
from tests.support.kubectl import kubectl

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module", autouse=True)
def installed(plane):
    deployment.install(plane)


def try_policy(plane, kind="PartitionPolicy", **fields):
    body = {"apiVersion": "reslice.dev/v1alpha1", "kind": kind, **fields}
    return plane.client.apply([body | {"metadata": {"name": "trial"}}], dryRun="All")[0]


def expression(**fields):
    return {"nodeSelector": {"matchExpressions": [{"key": "pool", **fields}]}}


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ({"migMode": "enable"}, 'supported values: "Keep", "Enable"'),
        ({"gpus": [-1]}, "greater than or equal to 0"),
        ({"gpus": [1, 1]}, "duplicate"),
        ({"gpus": []}, "at least 1"),
        ({"dryRun": "yes"}, "expected boolean"),
        ({"keepReady": {"1g.10gb": -1}}, "greater than or equal to 0"),
        ({"keepReady": {"nvidia.com/mig-1g.10gb": 1}}, "profile names such as 1g.10gb"),
        ({"nodeSelector": {"pool": "inference"}}, "not declared in schema"),
        ({"nodeSelector": {"matchLabels": {"a b": "c"}}}, "keys must be label keys"),
        (expression(operator="In"), "In and NotIn need values"),
        (expression(operator="Exists", values=["a"]), "take none"),
        ({"order": True}, "not declared in schema"),
        ({"eviction": "Always"}, 'supported values: "Never", "Preempt", "Defragment"'),
    ],
)
def test_nonsense_is_refused(plane, spec, complaint):
    with pytest.raises(ApiError, match=complaint):
        try_policy(plane, spec=spec)


def test_a_policy_without_a_spec_gets_the_defaults(plane):
    stored = try_policy(plane)

    defaults = {"dryRun": False, "migMode": "Keep", "ordered": False, "eviction": "Never"}
    assert stored["spec"] == defaults
    assert parse_policy(stored).spec.covers(7)


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        (None, "spec: Required"),
        ({}, "set either replicas or shareMiB"),
        ({"replicas": 2, "shareMiB": 1024}, "set either replicas or shareMiB"),
        ({"shareMib": 1024}, "not declared in schema"),
        ({"replicas": 0}, "greater than or equal to 1"),
        ({"replicas": 2, "placement": "pack"}, 'supported values: "Spread", "Pack"'),
        ({"replicas": 2, "devices": {"uuids": ["MIG-1"]}}, "should match"),
        ({"replicas": 2, "resourceName": "gpu"}, "should match"),
        *(
            ({"replicas": 2, "resourceName": name}, "use a name such as")
            for name in (
                *("kubernetes.io/gpu", "gpu.kubernetes.io/a"),
                *("requests.example.com/gpu", "nvidia.com/mig-none"),
            )
        ),
    ],
)
def test_the_server_and_the_planner_refuse_the_same_sharing_policies(plane, spec, complaint):
    with pytest.raises(ApiError, match=complaint):
        try_policy(plane, "SharingPolicy", **({} if spec is None else {"spec": spec}))
    metadata = {"name": "trial", "creationTimestamp": "2025-01-01T00:00:00Z"}
    with pytest.raises(ValueError, match="SharingSpec"):
        parse_sharing({"metadata": metadata, "spec": spec})


def test_a_sharing_policy_shows_its_defaults_and_columns(plane, stage):
    body = {"apiVersion": "reslice.dev/v1alpha1", "kind": "SharingPolicy", "spec": {"replicas": 4}}
    stored = plane.client.post(SHARING_POLICIES, body | {"metadata": {"name": "four"}})
    stage.stack.callback(plane.client.delete, SHARING_POLICIES)
    wait_until(lambda: "status" in plane.client.get(f"{SHARING_POLICIES}/four"), "a status")

    assert (stored["spec"]["placement"], stored["spec"]["gracePeriodSeconds"]) == ("Spread", 30)
    header, row = map(str.split, kubectl(plane, "get", "sharingpolicies").splitlines())
    assert " ".join(header) == (
        "NAME RESOURCE REPLICAS SHARE-MIB NODES DEVICES SHARES READY REASON AGE"
    )
    assert " ".join(row[:-1]) == "four nvidia.com/gpu.shared 4 0 0 0 False NoNodes"


@pytest.mark.parametrize(
    "example", sorted(data_folder("examples").glob("*.yaml")), ids=lambda p: p.name
)
def test_every_example_is_accepted(plane, example):
    objects = deployment.objects_in(example)

    assert len(plane.client.apply(objects, dryRun="All")) == len(objects) > 0


def test_kubectl_shows_columns_and_explains_fields(plane, stage):
    stage.policy()
    stage.await_condition("Ready", "NoNodes")

    header, row = map(str.split, kubectl(plane, "get", "partitionpolicies").splitlines())
    assert header == ["NAME", "NODES", "GPUS", "MIG-MODE", "DRY-RUN", "READY", "REASON", "AGE"]
    assert row[:-1] == ["default", "0", "0", "Keep", "false", "False", "NoNodes"]
    explanation = kubectl(plane, "explain", "partitionpolicy.spec.keepReady")
    assert "Idle slices to have ready" in explanation
