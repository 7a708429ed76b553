"""What a pod is told, and how seldom."""

import pytest

from reslice.model.names import MEMORY_LIMIT_ANNOTATION
from tests.agent.metering.host import raw_pod
from tests.agent.metering.node import AT_ONCE, REPORT

HOUR = 3600
OVERCOMMIT = AT_ONCE.model_copy(update={"allow_overcommit": True})


@pytest.mark.parametrize(("gpu", "device"), [(0, "GPU 0"), (1, "GPU 1"), (2, "3g.40gb@4 on GPU 2")])
def test_an_excess_is_reported_with_numbers_and_labelled_unenforced(node, gpu, device):
    node.pod("greedy", 20, REPORT, gpu)
    node.pod("exact", 9, REPORT, gpu)
    children = node.process("greedy", 30, gpu), node.process("exact", 9, gpu)
    node.live(60)
    message = (
        f"Container main used up to 30720 MiB of {device}, where its allowance is 20480 MiB. "
        "SharingPolicy notebooks reports this, and does not enforce it."
    )
    assert node.told() == [("greedy", message)]
    assert node.events[0]["source"] == {"component": "reslice", "host": "node-a"}
    assert [child.fate() for child in children] == [None, None]


def test_nothing_is_written_while_nothing_changes(node):
    node.pod("a", 20, REPORT)
    node.process("a", 30)
    node.live(HOUR)
    assert len(node.events) == 1


def test_a_container_that_keeps_crossing_its_allowance_causes_no_storm(node):
    node.pod("a", 20, REPORT)
    child = node.process("a", 1)
    for gib in range(21, 61):
        for figure in gib, 1:
            node.resize(child, figure)
            node.live(5)
    assert len(node.events) == 4
    node.live(600)
    assert len(node.events) == 5
    assert "up to 61440 MiB" in node.events[-1]["message"]


def test_a_pods_containers_share_one_event(node):
    node.pods["a"] = raw_pod("a", "left", "right")
    for name in "left", "right":
        node.allow("a", name, 1, REPORT)
        node.process("a", 2, container=name)
    node.live(20)
    ((_, message),) = node.told()
    assert "Container left used" in message
    assert "Container right used" in message


@pytest.mark.parametrize("written", ["12Gi", " 12288Mi\n", "1e30"])
def test_the_annotation_raises_the_allowance_where_the_policy_lets_it(node, written):
    node.pod("a", 4, OVERCOMMIT, annotations={MEMORY_LIMIT_ANNOTATION: written})
    child = node.process("a", 12)
    node.live(20)
    assert (child.fate(), node.events) == (None, [])
    assert node.metric("container_gpu_memory_allowance_bytes", "pod")["a"] >= 12 << 30


def test_a_raised_allowance_is_enforced_too(node):
    node.pod("a", 4, OVERCOMMIT, annotations={MEMORY_LIMIT_ANNOTATION: "12Gi"})
    child = node.process("a", 13)
    node.look()
    assert child.fate()
    assert f"is 12288 MiB. {MEMORY_LIMIT_ANNOTATION} sets that allowance." in node.told()[0][1]


@pytest.mark.parametrize(
    ("rule", "written", "cause"),
    [
        (AT_ONCE, "12Gi", "SharingPolicy notebooks does not set allowOvercommit"),
        (OVERCOMMIT, "12 GB", "'12 GB' is not a quantity such as 12Gi"),
        (OVERCOMMIT, "", "'' is not a quantity"),
        (OVERCOMMIT, "9" * 5000, "...' is not a quantity"),
        (OVERCOMMIT, "12", "'12' is less than the allowance"),
        (OVERCOMMIT, "-12Gi", "'-12Gi' is less than the allowance"),
    ],
    ids=["forbidden", "garbled", "empty", "endless", "no unit", "negative"],
)
def test_any_other_annotation_is_ignored_and_the_event_says_so(node, rule, written, cause):
    node.pod("a", 4, rule, annotations={MEMORY_LIMIT_ANNOTATION: written})
    child = node.process("a", 5)
    node.look()
    assert child.fate()
    assert len(node.events) == 2
    for event in node.events:
        assert f"is 4096 MiB. {MEMORY_LIMIT_ANNOTATION} is ignored: " in event["message"]
        assert cause in event["message"]
