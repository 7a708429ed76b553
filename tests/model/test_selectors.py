"""Label requirements and tolerations."""

import pytest

from reslice.model.selectors import Requirement, Taint, Toleration, selects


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


@pytest.mark.parametrize(
    ("operator", "value", "tolerated"),
    [
        ("Gt", "5", {"10"}),
        ("Lt", "5", {"0"}),
        ("Gt", "-1", {"0", "5", "10"}),
        ("Gt", "05", set()),
        ("Near", "5", set()),
    ],
)
def test_a_toleration_compares_numbers_only_in_their_plain_form(operator, value, tolerated):
    toleration = Toleration("sla", operator, value, "")
    taints = [Taint("sla", text, "NoSchedule") for text in ("", "0", "5", "10", "010", "high")]
    assert {taint.value for taint in taints if toleration.tolerates(taint)} == tolerated


@pytest.mark.parametrize(("value", "holds"), [(2**63 - 1, True), (2**63, False), ("007", True)])
def test_a_label_is_compared_as_an_integer_of_64_bits(value, holds):
    assert Requirement("k", "Gt", ("5",)).holds({"k": str(value)}) == holds
