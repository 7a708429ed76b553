"""`reslice plan` and `explain` for pods that ask by memory."""

import pytest

from tests.cli.saved import as_json, node, pod, policy, save, sharing
from tests.support.admitting import MEMORY, V_MEMORY


@pytest.fixture
def asked(tmp_path):
    def ask(*objects, command=("plan",)):
        return as_json(*command, "-f", save(tmp_path, policy(), *objects))

    return ask


def test_a_typed_pod_is_planned_as_the_webhook_would_leave_it(asked):
    plan = asked(node("n1", ""), pod("a", limits={MEMORY: "10Gi"}))

    assert [piece["profile"] for piece in plan["placements"][0]["slices"]] == ["1g.20gb"]
    assert plan["warnings"] == [
        "The webhook is assumed to run: default/a would ask for 1 x nvidia.com/mig-1g.20gb."
    ]


def test_volcanos_pods_share_a_gpu_by_their_memory(asked):
    pods = (pod(name, limits={V_MEMORY: 30000}) for name in "abc")
    plan = asked(node("n1", "whole=free"), sharing(replicas=10), *pods)

    assert [placed["pod"] for placed in plan["placements"]] == ["default/a", "default/b"]
    assert [waiting["reason"] for waiting in plan["waiting"]] == ["Full"]


@pytest.mark.parametrize(("size", "cause"), [("100Gi", "the largest on offer"), (12, "a unit")])
def test_a_refusal_is_foretold(asked, size, cause):
    objects = node("n1", ""), pod("a", limits={MEMORY: size})
    plan, answer = asked(*objects), asked(*objects, command=("explain", "a"))

    assert (plan["placements"], plan["waiting"], answer["state"]) == ([], [], "Refused")
    assert cause in plan["warnings"][0]
    assert cause in answer["message"]


def test_a_stored_pod_that_the_webhook_missed_stays_as_it_is(asked):
    plan = asked(node("n1", ""), pod("a", limits={MEMORY: "1Gi"}, metadata={"uid": "1-2-3"}))

    assert [waiting["reason"] for waiting in plan["waiting"]] == ["NotTranslated"]


def test_a_workload_that_asks_by_memory_is_not_skipped_in_silence(asked):
    template = {"spec": pod("a", limits={MEMORY: "1Gi"})["spec"]}
    job = {"kind": "Job", "metadata": {"name": "a"}, "spec": {"template": template}}

    assert "Skipped 1 Job" in asked(node("n1", ""), job)["warnings"][0]
