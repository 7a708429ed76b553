import pytest

from tests.cli.saved import as_json, complaint, node, pod, policy, run, save
from tests.support.evicting import budget, owned

HOLDERS = {"status-holders-0": "1g.10gb@6=team/db", "status-holders-1": "1g.10gb@6=other/web"}
OBJECTS = [
    node("n1", "1g.10gb@6=used", "1g.10gb@6=used", notes=HOLDERS),
    pod("team/db", "1g.10gb", nodeName="n1"),
    pod("other/web", "1g.10gb", nodeName="n1", metadata=owned(app="web")),
]
LARGE = pod("team/large", "7g.80gb")
EVICTION = {
    "pod": "other/web",
    "for": "team/large",
    "node": "n1",
    "slices": [{"gpu": 1, "profile": "1g.10gb", "start": 6}],
    "moved": True,
}


def test_plan_shows_evictions_and_says_that_it_knows_no_budget(tmp_path):
    saved = save(tmp_path, *OBJECTS, LARGE, policy(eviction="Defragment"))

    text = " ".join(run("plan", "-f", saved).stdout.split())

    assert as_json("plan", "-f", saved)["evictions"] == [EVICTION]
    assert as_json("explain", "large", "-f", saved)["evictions"] == [EVICTION]
    assert text.startswith("1 pod would be evicted.")
    assert "other/web from 1g.10gb@6 on GPU 1 of n1 (movable" in text
    assert "No PodDisruptionBudget was read" in text


@pytest.mark.parametrize(("allowed", "expected"), [(1, [EVICTION]), (0, [])])
def test_budgets_are_read_from_files(tmp_path, allowed, expected):
    guard = budget(allowed, namespace="other", app="web")
    saved = save(tmp_path, *OBJECTS, LARGE, policy(eviction="Defragment"), guard)

    planned = as_json("plan", "-f", saved)

    assert (planned["evictions"], planned["warnings"]) == (expected, [])


def test_under_never_explain_gives_the_same_set_as_advice(tmp_path):
    saved = save(tmp_path, *OBJECTS, LARGE, policy())

    answer = as_json("explain", "large", "-f", saved)

    assert as_json("plan", "-f", saved)["evictions"] == answer["evictions"] == []
    assert (answer["advice"]["eviction"], answer["advice"]["evictions"]) == (
        "Defragment",
        [EVICTION],
    )
    assert "Advice: evicting 1 pod would make room" in run("explain", "large", "-f", saved).stdout


@pytest.mark.parametrize(
    ("fields", "expected"), [({}, ["team/db"]), ({"preemptionPolicy": "Never"}, [])]
)
def test_priority_classes_decide_for_typed_pods_whether_bound_or_waiting(
    tmp_path, fields, expected
):
    classes = [
        {"kind": "PriorityClass", "metadata": {"name": "low"}, "value": -5},
        {"kind": "PriorityClass", "metadata": {"name": "usual"}, "value": 0, **fields},
    ]
    low = pod("team/db", "1g.10gb", nodeName="n1", priorityClassName="low")
    large = pod("team/large", "7g.80gb", priorityClassName="usual")
    saved = save(tmp_path, OBJECTS[0], low, large, *classes, policy(eviction="Preempt"))

    assert [entry["pod"] for entry in as_json("plan", "-f", saved)["evictions"]] == expected


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (budget("some"), "status.disruptionsAllowed should be a whole number"),
        (pod("a", "1g.10gb", metadata={"ownerReferences": ["me"]}), "ownerReferences[0] should be"),
    ],
)
def test_bad_input_is_named(tmp_path, broken, cause):
    assert cause in complaint("plan", "-f", save(tmp_path, broken))
