"""`plan`, `explain` and `status` on saved ResourceClaims."""

import pytest

from reslice.model.dra.classes import nvidia_classes
from tests.cli.saved import as_json, pod, policy, run, save
from tests.support.claims import of_profile, template, with_claims
from tests.support.dra_worlds import dra_node


@pytest.fixture
def saved(tmp_path):
    good, bad = template("good", of_profile("3g.40gb")), template("bad", of_profile("9g.9gb"))
    pods = with_claims(pod("served"), good), with_claims(pod("hopeless"), bad)
    return save(tmp_path, dra_node("n1", ""), policy(), *nvidia_classes(), good, bad, *pods)


def test_plan_carves_for_a_claim(saved):
    done = run("plan", "-f", saved)
    assert (done.exit_code, "3g.40gb@4" in done.output) == (0, True), done.output


def test_explain_says_why_a_claim_gets_nothing(saved):
    assert "ClaimNotServed" in str(as_json("explain", "hopeless", "-f", saved))
    assert "9g.9gb" in run("explain", "hopeless", "-f", saved).output


def test_explain_says_what_a_claim_gets(saved):
    answer = as_json("explain", "served", "-f", saved)
    assert (answer["state"], answer["node"]) == ("Placed", "n1")


def test_status_counts_the_pods_that_wait_for_claims(saved):
    assert "hopeless" in str(as_json("status", "-f", saved))
