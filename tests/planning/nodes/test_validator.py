"""The slice that lets an empty node pass the GPU Operator's validation."""

import pytest

from tests.support.builders import A30, A100, H100, World, asking, node, pod, policy, sharing, table

LABEL = "nvidia.com/gpu.deploy.operator-validator"
GPU = "nvidia.com/gpu"
FOREIGN = "example.com/gpu"


def validated(*gpus, value="true", **options):
    return node("n", *gpus, labels={LABEL: value}, **options)


def profiles(world):
    states = world.node("n").status.states
    return sorted(instance.profile for layout in states.values() for instance in layout)


@pytest.mark.parametrize(
    ("model", "smallest"), [(H100, "1g.10gb"), (A100, "1g.5gb"), (A30, "1g.6gb")]
)
def test_an_empty_node_gets_one_smallest_slice_and_comes_to_rest(model, smallest):
    world = World(validated("", "", model=model))
    world.settle()
    writes = world.writes

    world.run(3600)

    assert (profiles(world), world.destroyed, world.writes) == ([smallest], [], writes)


@pytest.mark.parametrize("value", ["true", "paused-for-driver-upgrade"])
def test_it_is_carved_on_a_node_that_is_cordoned_for_an_upgrade(value):
    taint = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
    world = World(validated("", value=value, unschedulable=True, taints=[taint]))
    world.settle()
    assert profiles(world) == ["1g.10gb"]


@pytest.mark.parametrize(
    "objects",
    [
        [node("n", "")],
        [validated("", value="false")],
        [validated("", value="false_paused-for-driver-upgrade")],
        [validated("", "whole")],
        [validated("", "whole"), sharing(replicas=2)],
        [validated("", "3g.40gb@4")],
        [validated("", "3g.40gb@4=team/a")],
        [validated(""), policy(dryRun=True)],
        [validated(""), policy(gpus=[1])],
        [validated("whole"), policy(migMode="Auto"), sharing(replicas=2, resourceName=FOREIGN)],
    ],
)
def test_nothing_is_carved_where_it_is_not_needed_or_not_allowed(objects):
    world = World(*objects)
    world.settle()
    assert (world.created, world.destroyed) == ([], [])


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        ([validated(""), policy(keepReady={"3g.40gb": 1})], ["3g.40gb"]),
        ([validated(""), pod("p", "7g.80gb")], ["7g.80gb"]),
        ([validated("whole"), policy(migMode="Enable")], ["1g.10gb"]),
        ([validated("3g.40gb@4=split")], ["1g.10gb", "3g.40gb"]),
        ([validated("", "whole"), sharing(replicas=2, resourceName=FOREIGN)], ["1g.10gb", "whole"]),
        (
            [validated(""), sharing(replicas=2, devices={"profiles": ["1g.10gb"]})],
            ["1g.10gb"],
        ),
        (
            [
                validated(""),
                sharing(replicas=2, resourceName=FOREIGN, devices={"profiles": ["1g.10gb"]}),
            ],
            ["1g.10gb+me"],
        ),
    ],
)
def test_only_what_is_offered_under_nvidias_names_counts(objects, expected):
    world = World(*objects)
    world.run(600)
    assert profiles(world) == expected


def test_the_geometry_table_holds():
    world = World(validated(""), table=table(H100, "{3g.40gb: 2}", "{7g.80gb: 1}"))
    world.settle()
    assert profiles(world) == ["3g.40gb"]


@pytest.mark.parametrize(
    ("waiting", "expected"),
    [
        (pod("p", "7g.80gb"), "7g.80gb"),
        (pod("p", "1g.10gb"), "1g.10gb"),
        (asking("p", GPU), "whole"),
    ],
)
def test_it_gives_way_to_a_pod_and_does_not_come_back(waiting, expected):
    world = World(validated(""), policy(migMode="Auto"))
    world.settle()
    assert profiles(world) == ["1g.10gb"]

    world.add(waiting)
    world.settle()
    assert world.where("p") == "n"
    world.delete("p")
    world.run(3600)

    assert profiles(world) == [expected]


def test_it_gives_way_to_shares_under_another_name_and_returns_when_they_are_idle():
    shared = sharing(replicas=2, resourceName=FOREIGN, devices={"profiles": ["7g.80gb"]})
    world = World(validated(""), shared)
    world.settle()

    world.add(asking("p", FOREIGN))
    world.run(60)
    assert (world.where("p"), profiles(world)) == ("n", ["7g.80gb"])
    world.delete("p")
    world.run(60)

    assert profiles(world) == ["1g.10gb"]


def test_a_gpu_that_cannot_carve_it_is_not_asked_for_ever():
    world = World(validated(""))
    world.failing["n", 0] = "cannot create it: Unknown Error"
    world.run(3600)
    writes = world.writes

    world.run(3600)

    assert world.writes == writes
