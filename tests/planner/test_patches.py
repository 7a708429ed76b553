"""The planner's patches, on a real API server and under the shipped account."""

import asyncio
import uuid

import pytest

from reslice.kube.api import NODES, POLICIES, ApiError, namespaced
from reslice.model.annotations import Spec, decode_layout
from reslice.model.names import NAMESPACE
from reslice.model.nodes import parse_node
from reslice.model.pods import Nomination, parse_pod
from reslice.model.policies import Condition, PolicyStatus
from reslice.planner import report
from reslice.planner.apply import write_nomination, write_spec
from reslice.sandbox import deployment
from tests.kube.real import connected

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def write(plane):
    deployment.install(plane)
    kubeconfig = plane.client.kubeconfig_for(NAMESPACE, "reslice-planner", plane.root / "writes")

    async def main(function, *arguments):
        async with connected(kubeconfig) as api:
            return await function(api, *arguments)

    return lambda *call: asyncio.run(main(*call))


@pytest.fixture
def create(plane):
    paths = []

    def create(path, annotations=None, **body):
        name = f"written-{uuid.uuid4().hex[:8]}"
        paths.append(f"{path}/{name}")
        metadata = {"name": name, "annotations": annotations}
        return plane.client.post(path, {"metadata": metadata, **body})

    yield create
    for path in paths:
        plane.client.delete(path, gracePeriodSeconds=0)


def refused_as_outdated(write, *call):
    with pytest.raises(ApiError) as caught:
        write(*call)
    return caught.value.status == 409


def test_a_spec_replaces_the_old_one_and_nothing_else_unless_the_view_is_outdated(write, create):
    others = {"reslice.dev/status-gpu-0": "", "reslice.dev/spec-later": "", "team": "a"}
    node = parse_node(create(NODES, others | {"reslice.dev/spec-gpu-1": "garbled"}))
    answer = write(write_spec, node, Spec("1-1", {0: decode_layout("3g.40gb@4")}))
    assert answer["metadata"]["annotations"] == others | {
        "reslice.dev/spec-plan": "1-1",
        "reslice.dev/spec-gpu-0": "3g.40gb@4",
    }
    assert refused_as_outdated(write, write_spec, node, Spec("1-2"))


def test_a_nomination_is_set_and_withdrawn_with_its_note_unless_outdated(write, create):
    spec = {"schedulerName": "nobody", "containers": [{"name": "c", "image": "none"}]}
    pod = parse_pod(create(namespaced("default", "pods"), spec=spec))
    nominated = parse_pod(write(write_nomination, pod, Nomination(node="n1", times=1)))
    assert (nominated.nominated_node, nominated.nominated_by_us) == ("n1", True)
    assert refused_as_outdated(write, write_nomination, pod, Nomination(node="n2", times=1))
    withdrawn = parse_pod(write(write_nomination, nominated, Nomination(times=1)))
    assert (withdrawn.nominated_node, withdrawn.nomination) == (None, Nomination(times=1))


@pytest.fixture
def policy(write, create):
    spec = {"nodeSelector": {"matchLabels": {"pool": "none"}}}
    return create(POLICIES, apiVersion="reslice.dev/v1alpha1", kind="PartitionPolicy", spec=spec)


async def write_policy_status(api, stored, wanted):
    patch = report.status_patch(stored, wanted)
    path = f"{POLICIES}/{stored['metadata']['name']}/status"
    return await api.patch(path, patch) if patch else stored


def status(ready, message, **fields):
    condition = Condition(type="Ready", status=ready, reason="Because", message=message)
    return PolicyStatus(nodes=1, conditions=(condition,), **fields)


def test_a_policys_status_is_written_only_if_it_differs(write, policy):
    first = write(write_policy_status, policy, status("True", "a", would_change=("x",)))
    assert (first["status"]["observedGeneration"], first["status"]["wouldChange"]) == (1, ["x"])
    second = write(write_policy_status, first, status("True", "a"))
    assert "wouldChange" not in second["status"]
    assert write(write_policy_status, second, status("True", "a")) is second
    assert refused_as_outdated(write, write_policy_status, first, status("False", "b"))


def test_a_conditions_time_moves_only_with_its_status(write, policy, monkeypatch):
    years = []
    for year, wanted in enumerate([("True", "a"), ("True", "b"), ("False", "b")], 2001):
        monkeypatch.setattr(report, "timestamp", lambda year=year: f"{year}-01-01T00:00:00Z")
        policy = write(write_policy_status, policy, status(*wanted))
        years.append(policy["status"]["conditions"][0]["lastTransitionTime"][:4])
    assert years == ["2001", "2001", "2003"]
