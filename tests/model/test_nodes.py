"""Nodes, as read from the API's JSON."""

from reslice.model.nodes import parse_node
from tests.support.builders import node


def test_a_node_has_gpus_if_its_agent_or_nvidias_labels_say_so():
    absent = {"nvidia.com/gpu.present": "false"}
    assert parse_node(node("n1")).has_gpus
    assert parse_node(node("n1", "", labels=absent)).has_gpus
    assert not parse_node(node("n1", labels=absent)).has_gpus
    assert not parse_node({"metadata": {"name": "bare", "uid": "u"}}).has_gpus
