"""PartitionPolicies, as read from the API's JSON."""

import pytest

from reslice.model.policies import parse_policy
from reslice.model.records import cause_of
from reslice.model.selectors import selects
from tests.support.builders import policy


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
