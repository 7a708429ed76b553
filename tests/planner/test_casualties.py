"""Which refused pods are told that nothing will replace them."""

import pytest

from reslice.planner.casualties import casualty_notice
from tests.support.builders import START, asking

SPLIT = "they would be split as 6 + 4, which the SharingPolicy does not allow"


@pytest.mark.parametrize(
    ("resource", "message", "is_told"),
    [
        ("nvidia.com/gpu", "", True),
        ("nvidia.com/gpu.shared", "", True),
        ("example.com/gpu-gib", SPLIT, True),
        ("example.com/fpga", "no healthy devices present", False),
    ],
)
def test_only_a_pod_that_asked_for_gpus_is_told(resource, message, is_told):
    status = {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": message}
    refused = asking("p", resource, nodeName="n1", status=status)
    assert (casualty_notice(refused, START) is not None) == is_told
