"""Pods, nodes and policies, as read from the API's JSON."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from reslice.model.nodes import parse_node
from reslice.model.pods import Nomination, effective_request, parse_pod
from reslice.model.policies import parse_policy
from reslice.model.quantities import amounts
from reslice.model.records import cause_of
from reslice.model.selectors import Requirement, Taint, Toleration, selects
from tests.support.builders import START, node, pod, policy


@pytest.mark.parametrize(
    ("resource", "text", "amount"),
    [
        ("cpu", "2", 2000),
        ("cpu", "0.1", 100),
        ("cpu", "250m", 250),
        ("cpu", "100u", 1),
        ("cpu", 1.5, 1500),
        ("memory", "1.5Gi", 3 << 29),
        ("memory", "129e6", 129_000_000),
        ("memory", "129M", 129_000_000),
        ("memory", "1E", 10**18),
        ("memory", "1Ei", 1 << 60),
        ("memory", "1E3", 1000),
        ("memory", "1500m", 2),
        ("memory", "1e999999999", 10**30),
        ("memory", "1e-999999999", 1),
        ("nvidia.com/gpu", "199k", 199_000),
    ],
)
def test_quantities_are_counted_as_by_the_scheduler(resource, text, amount):
    assert amounts({resource: text}) == {resource: amount}


@pytest.mark.parametrize("text", ["", "Gi", "1GB", "1K", "1 Gi", "1e3Ki", "1,5"])
def test_what_is_no_quantity_is_refused(text):
    with pytest.raises(ValueError, match="is not a quantity"):
        amounts({"memory": text})


def asks(count, **fields):
    return {"resources": {"limits": {"x": count}}, **fields}


def sidecar(count):
    return asks(count, restartPolicy="Always")


@pytest.mark.parametrize(
    ("init", "containers", "expected"),
    [
        ([], [asks(1), asks(2), {}], 3),
        ([asks(2), asks(4)], [asks(1), asks(2)], 4),
        ([asks(2)], [asks(1), asks(2)], 3),
        ([sidecar(2)], [asks(1)], 3),
        ([sidecar(2), asks(4)], [asks(1)], 6),
        ([asks(4), sidecar(2)], [asks(1)], 4),
        ([], [{"resources": {"requests": {"x": 1}, "limits": {"x": 5}}}], 1),
    ],
)
def test_a_pod_needs_the_most_that_runs_at_once(init, containers, expected):
    assert effective_request({"initContainers": init, "containers": containers}) == {"x": expected}


def test_a_pod_level_request_replaces_the_containers_and_overhead_comes_on_top():
    spec = {
        "containers": [{"resources": {"requests": {"cpu": "1", "memory": "100", "x": "1"}}}],
        "resources": {"requests": {"cpu": "4"}},
        "overhead": {"cpu": "250m", "memory": "20"},
    }
    assert effective_request(spec) == {"cpu": 4250, "memory": 120, "x": 1}


def test_slices_are_counted_by_profile_and_a_request_for_none_is_no_demand():
    none = {"nvidia.com/mig-7g.80gb": "0", "nvidia.com/gpu": "0", "a.io/fpga": "1"}
    parsed = parse_pod(pod("a/b", "1g.10gb+me", "2g.20gb", "2g.20gb", requests=none, age=5))
    assert parsed.slices == {"1g.10gb+me": 1, "2g.20gb": 2}
    assert (parsed.key, parsed.created, parsed.waits_for_slices) == ("a/b", START - 5, True)
    assert not parse_pod(pod("p", requests=none)).waits_for_slices


def test_a_pod_typed_by_hand_gets_what_the_server_would_fill_in():
    metadata = {"name": "p", "labels": {"version": 2}, "creationTimestamp": None}
    parsed = parse_pod({"metadata": metadata, "spec": {"containers": [{}]}})
    assert (parsed.key, parsed.uid, parsed.created) == ("default/p", "default/p", 0)
    assert parsed.labels == {"version": "2"}
    assert parse_node({"metadata": {"name": "n"}}).uid == "n"


@pytest.mark.parametrize(
    "stamp",
    ["1970-01-02T00:00:00Z", datetime(1970, 1, 2, tzinfo=UTC), datetime(1970, 1, 2)],
)
def test_a_timestamp_may_be_text_or_a_datetime(stamp):
    assert parse_pod(pod("p", metadata={"creationTimestamp": stamp})).created == 86400


def test_replicas_share_their_requests_and_constraints():
    first, second = (parse_pod(pod(name, "1g.10gb", nodeSelector={"a": "b"})) for name in "pq")
    assert first.requests is second.requests
    assert first.constraints is second.constraints


def test_a_changed_copy_of_a_pod_derives_its_fields_anew():
    bound = replace(parse_pod(pod("p", "1g.10gb")), name="q", node="n1")
    assert (bound.key, bound.waits_for_slices) == ("team/q", False)


def test_an_ephemeral_volumes_claim_is_named_after_the_pod():
    volumes = [
        {"name": "a", "persistentVolumeClaim": {"claimName": "data"}},
        {"name": "b", "ephemeral": {}},
        {"name": "c", "emptyDir": {}},
    ]
    assert parse_pod(pod("p", volumes=volumes)).claims == ("data", "p-b")


def test_the_placeholders_label_means_nothing_in_a_users_namespace():
    labelled = {"labels": {"reslice.dev/placeholder": "x"}}
    assert parse_pod(pod("reslice-system/p", metadata=labelled)).placeholder
    assert not parse_pod(pod("team/p", metadata=labelled)).placeholder


@pytest.mark.parametrize(
    ("note", "ours"),
    [('{"node":"n1","times":2}', True), ('{"node":"n2","times":2}', False), ("{", False)],
)
def test_a_nomination_is_ours_only_if_the_note_names_that_node(note, ours):
    metadata = {"annotations": {"reslice.dev/nomination": note}}
    raw = pod("p", metadata=metadata, status={"nominatedNodeName": "n1"})
    assert parse_pod(raw).nominated_by_us == ours


def test_the_note_of_a_nomination_keeps_its_stored_form():
    assert Nomination(node="n1", times=2).model_dump_json() == '{"node":"n1","times":2}'


@pytest.mark.parametrize(
    ("operator", "values", "holds_for"),
    [
        ("In", ("5", "a"), {"5", "a"}),
        ("In", ("",), {""}),
        ("NotIn", ("5",), {None, "", "10", "a"}),
        ("Exists", (), {"", "5", "10", "a"}),
        ("DoesNotExist", (), {None}),
        ("Gt", ("5",), {"10"}),
        ("Lt", ("10",), {"5"}),
        ("Gt", ("x",), set()),
        ("Near", ("5",), set()),
    ],
)
def test_label_requirements_mean_what_they_do_to_the_scheduler(operator, values, holds_for):
    labels = {value: {} if value is None else {"k": value} for value in (None, "", "5", "10", "a")}
    requirement = Requirement("k", operator, values)
    assert {value for value in labels if requirement.holds(labels[value])} == holds_for


def test_an_empty_selector_matches_every_node():
    assert selects((), {})


@pytest.mark.parametrize(
    ("toleration", "tolerates"),
    [
        (("gpu", "Equal", "yes", "NoSchedule"), True),
        (("gpu", "", "yes", ""), True),
        (("gpu", "Exists", "", ""), True),
        (("", "Exists", "", ""), True),
        (("gpu", "", "", ""), False),
        (("gpu", "Exists", "", "NoExecute"), False),
        (("other", "Exists", "", ""), False),
    ],
)
def test_tolerations_mean_what_they_do_to_the_scheduler(toleration, tolerates):
    assert Toleration(*toleration).tolerates(Taint("gpu", "yes", "NoSchedule")) == tolerates


def test_a_node_has_gpus_if_its_agent_or_nvidias_labels_say_so():
    absent = {"nvidia.com/gpu.present": "false"}
    assert parse_node(node("n1")).has_gpus
    assert parse_node(node("n1", "", labels=absent)).has_gpus
    assert not parse_node(node("n1", labels=absent)).has_gpus
    assert not parse_node({"metadata": {"name": "bare", "uid": "u"}}).has_gpus


def test_an_empty_policy_covers_everything_and_switches_nothing():
    spec = parse_policy(policy()).spec
    assert (spec.covers(63), spec.dry_run, spec.mig_mode) == (True, False, "Keep")
    assert (spec.node_selector.requirements, spec.keep_ready) == ((), {})


def test_a_policys_selector_needs_its_labels_and_its_expressions():
    selector = {
        "matchLabels": {"pool": "a"},
        "matchExpressions": [{"key": "spot", "operator": "DoesNotExist"}],
    }
    requirements = parse_policy(policy(nodeSelector=selector)).spec.node_selector.requirements
    assert selects(requirements, {"pool": "a"})
    assert not selects(requirements, {"pool": "a", "spot": ""})
    assert not selects(requirements, {})


@pytest.mark.parametrize(
    "spec", [{"migMode": "Sometimes"}, {"gpus": []}, {"gpus": [-1]}, {"keepReady": {"small": 1}}]
)
def test_a_policy_that_cannot_be_read_names_the_field(spec):
    with pytest.raises(ValueError, match="validation error") as caught:
        parse_policy(policy(**spec))
    assert cause_of(caught.value).startswith(*spec)
