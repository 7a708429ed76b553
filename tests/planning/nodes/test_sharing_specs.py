"""SharingPolicies reach every GPU node's spec, whatever else is true of the node."""

import pytest

from tests.support.builders import A100, World, node, policy, sharing

SHARED = "nvidia.com/gpu.shared"


def shared_gpus(world, name="n1"):
    return [rule.gpus for rule in world.node(name).spec.sharing]


@pytest.mark.parametrize(
    "partition",
    [policy(), policy(dryRun=True), policy(nodeSelector={"matchLabels": {"pool": "other"}})],
    ids=["managed", "dry run", "not selected"],
)
def test_a_sharing_policy_is_written_once_and_its_resource_outlasts_it(partition):
    world = World(
        node("n1", "whole", "whole"), partition, sharing(replicas=4, devices={"gpus": [1]})
    )
    world.settle()
    assert shared_gpus(world) == [(1,)]
    assert not world.plan().specs
    world.sharing.clear()
    world.settle()
    assert shared_gpus(world) == []
    assert world.node("n1").spec.shared_resources == (SHARED,)


def test_a_node_keeps_its_rules_while_it_reports_no_gpus():
    world = World(node("n1", "whole"), sharing(replicas=4))
    world.settle()
    world.report("n1", gpus=(), states={}, error="NVML cannot be loaded")
    world.settle()
    assert shared_gpus(world) == [(0,)]


def test_nodes_that_differ_in_what_a_policy_looks_at_get_their_own_rules():
    world = World(
        node("n1", "whole", "whole"),
        node("n2", "whole", "whole"),
        node("n3", "whole", "whole", model=A100),
        node("n4", "whole", "whole", labels={"pool": "dev"}),
        sharing("one", age=30, replicas=2, devices={"uuids": ["GPU-n2-1"]}),
        sharing("model", age=20, replicas=2, devices={"models": [A100]}),
        sharing(
            "dev", replicas=2, devices={"gpus": [0]}, nodeSelector={"matchLabels": {"pool": "dev"}}
        ),
    )
    world.settle()
    assert [shared_gpus(world, name) for name in world.nodes] == [[], [(1,)], [(0, 1)], [(0,)]]
