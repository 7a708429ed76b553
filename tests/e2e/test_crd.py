"""What `kubectl` makes of the PartitionPolicy CRD."""

import pytest

from reslice.model.data import data_folder
from reslice.model.policies import parse_policy
from reslice.sandbox import deployment
from reslice.sandbox.client import ApiError
from tests.support.kubectl import kubectl

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module", autouse=True)
def installed(plane):
    deployment.install(plane)


def try_policy(plane, **fields):
    body = {"apiVersion": "reslice.dev/v1alpha1", "kind": "PartitionPolicy", **fields}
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
        ({"ordered": True}, "not declared in schema"),
    ],
)
def test_nonsense_is_refused(plane, spec, complaint):
    with pytest.raises(ApiError, match=complaint):
        try_policy(plane, spec=spec)


def test_a_policy_without_a_spec_gets_the_defaults(plane):
    stored = try_policy(plane)

    assert stored["spec"] == {"dryRun": False, "migMode": "Keep"}
    assert parse_policy(stored).spec.covers(7)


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
