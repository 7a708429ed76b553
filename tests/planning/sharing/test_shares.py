"""Pods that ask for a SharingPolicy's resource."""

import pytest

from reslice.model.layouts import Instance
from tests.support.builders import (
    World,
    asking,
    changes,
    node,
    placed,
    pod,
    policy,
    reasons,
    sharing,
    told,
)

GPU = "nvidia.com/gpu"
SHARED = "nvidia.com/gpu.shared"
SMALL = {"profiles": ["1g.10gb"]}
NAMES = [SHARED, GPU, "nvidia.com/mig-1g.10gb", "nvidia.com/mig-1g.10gb.shared", "a.io/part"]


def pods(count, resource=SHARED, shares=1):
    return [asking(f"p{number}", resource, shares) for number in range(count)]


def shares(decided):
    return {p.pod.name: p.devices for p in decided.placements}


def cause(decided):
    reason, _, message = told(decided).partition(": ")
    return f"{reason}: {message.partition('Node n1 ')[2]}"


@pytest.mark.parametrize("resource", NAMES)
def test_a_burst_gets_as_few_slices_as_its_shares_need(resource):
    rule = sharing(replicas=4, devices=SMALL, resourceName=resource)
    world = World(node("n1", "", ""), node("n2", ""), rule, *pods(8, resource))
    assert len(world.write().placements) == 8
    assert world.write().specs == {}
    world.run(3600)
    assert [world.where(name) for name in world.pods] == ["n1"] * 8
    assert len(world.created) == 2
    world.delete("p3")
    world.add(asking("late", resource))
    assert changes(world.plan()) == []
    world.add(asking("later", resource))
    world.run(3600)
    assert (len(world.created), world.destroyed, world.where("later")) == (3, [], "n1")


def test_nothing_more_is_carved_whichever_of_pod_and_node_shows_an_admission_first():
    world = World(node("n1", ""), sharing(replicas=4, devices=SMALL), *pods(4))
    world.write()
    world.comply()
    world.bind("p0", "n1")
    world.bind("p1", "n1")
    assert (changes(world.plan()), len(world.plan().placements)) == ([], 2)
    waiting = pods(4)
    world.add(*pods(4))
    world.schedule()
    world.add(*waiting)
    assert (changes(world.plan()), reasons(world.plan())) == ([], {})
    for name in world.pods:
        world.bind(name, "n1")
    world.add(asking("fifth", SHARED))
    assert len(world.plan().changes[0].create) == 1


def test_a_pod_that_never_takes_its_share_causes_one_carve():
    world = World(node("n1", ""), sharing(replicas=4, devices=SMALL), *pods(1))
    world.picky.add("p0")
    assert reasons(world.run(24 * 3600)) == {"p0": "SliceNotTaken"}
    assert len(world.created) == 1


def test_shares_on_a_faulty_slice_are_made_up_for():
    world = World(node("n1", ""), sharing(replicas=2, devices=SMALL), *pods(2))
    world.settle()
    world.fault("n1", 0, world.created[0])
    world.add(asking("new", SHARED))
    decided = world.write()
    assert (len(decided.changes[0].create), len(decided.placements[0].slices)) == (2, 1)
    assert world.write().specs == {}


def test_the_shares_of_a_slice_with_a_foreign_process_are_not_counted_on():
    world = World(node("n1", "1g.10gb@0"), sharing(replicas=4, devices=SMALL))
    world.settle()
    world.report("n1", states={0: {Instance("1g.10gb", 0): "used"}})
    world.add(*pods(1))
    assert len(world.plan().changes) == 1


def test_time_slices_under_the_name_of_whole_gpus_do_not_hold_enable_back():
    rule = sharing(replicas=4, devices={"gpus": [0]}, resourceName=GPU)
    world = World(node("n1", "whole", "whole=team/a"), rule, policy(migMode="Enable"))
    world.settle()
    world.add(*pods(3, GPU))
    world.settle()
    world.delete("a")
    assert changes(world.plan()) == ["n1 GPU 1: turn MIG on"]


def test_the_single_strategy_carves_a_slice_for_each_pod_and_uses_whole_gpus_too():
    single = sharing(replicas=1, devices=SMALL, resourceName=GPU)
    world = World(node("n1", "", "whole"), single, *pods(9, GPU))
    assert cause(world.run(60)).startswith("Full: has 0 of 8 shares free")
    assert len(world.created) == 7


def test_several_replicas_get_a_slice_each():
    world = World(node("n1", ""), sharing(replicas=4, devices=SMALL), *pods(2, shares=3))
    world.settle()
    assert (len(world.created), world.where("p1")) == (3, "n1")


@pytest.mark.parametrize(("placement", "gpus"), [("Spread", [0, 1]), ("Pack", [0, 0])])
def test_placement_follows_the_policy(placement, gpus):
    world = World(node("n1", "whole", "whole"), sharing(replicas=4, placement=placement), *pods(2))
    assert list(shares(world.plan()).values()) == [f"1 share of GPU {gpu}" for gpu in gpus]


def gibibytes(**terms):
    """Two GPUs of 80 shares, each with 30 left."""
    world = World(
        node("n1", "whole", "whole"), sharing(shareMiB=1024, **terms), *pods(2, shares=50)
    )
    world.settle()
    return world


def test_memory_stays_on_one_device_unless_it_may_be_split():
    world = gibibytes()
    world.add(asking("p", SHARED, 40))
    assert cause(world.plan()) == (
        "Fragmented: has 60 of 160 shares free, and the pod needs 40, but no one device has more "
        "than 30. In the way: GPU 0 (50 of 80 shares taken), GPU 1 (50 of 80 shares taken)."
    )
    world = gibibytes(allowSplitting=True)
    world.add(asking("p", SHARED, 40))
    assert shares(world.plan()) == {"p": "30 shares of GPU 0, 10 shares of GPU 1"}


def test_a_whole_multiple_takes_idle_devices_and_another_excess_is_too_large():
    requests = asking("two", SHARED, 160), asking("odd", SHARED, 100)
    decided = World(node("n1", "whole", "whole"), sharing(shareMiB=1024), *requests).plan()
    assert shares(decided) == {"two": "80 shares of GPU 0, 80 shares of GPU 1"}
    assert cause(decided).startswith(
        "TooLarge: could not hold that even if empty: a device has at most 80 shares"
    )


def test_shares_of_an_old_and_smaller_unit_are_not_counted_on():
    world = gibibytes()
    world.add(sharing(shareMiB=2048), asking("p", SHARED, 5))
    assert reasons(world.plan()) == {"p": "Full"}


def test_two_replicas_wait_while_only_one_gpu_has_any():
    world = World(node("n1", "whole=team/a", "whole"), sharing(replicas=4), asking("p", SHARED, 2))
    assert cause(world.settle()) == (
        "Fragmented: has 4 of 4 shares free, and the pod needs 2, each on a device of its own, but "
        "they are on 1 device. Pods that asked for something else use 1 GPU that could offer "
        "them. In the way: GPU 0 (pod a)."
    )


WAITS = {
    "TooLarge: could not hold that even if empty: each replica needs a device of its own, and it "
    "has at most 2.": [node("n1", "whole", "whole"), sharing(replicas=4), asking("p", SHARED, 3)],
    "Full: has 0 of 1 share free, and the pod needs 1. In the way: GPU 0 (pod p0).": [
        node("n1", "whole"),
        sharing(replicas=1),
        *pods(2),
    ],
    "Full: has 0 of 0 shares free, and the pod needs 1. It has no room to carve more.": [
        node("n1", "7g.80gb@0=team/a"),
        sharing(replicas=4, devices=SMALL),
        *pods(1),
    ],
    f"OnlyShared: offers each 1g.10gb on 1 of 1 GPU only as {SHARED}.": [
        node("n1", "1g.10gb@0"),
        sharing(replicas=4, devices=SMALL),
        pod("p", "1g.10gb"),
    ],
    f"OnlyShared: offers the whole of 1 of 2 GPUs only as {SHARED}.": [
        node("n1", "whole", "whole=team/a"),
        sharing(replicas=4, devices={"gpus": [0]}),
        asking("p", GPU),
    ],
    f"NotShared: shares no device as {SHARED}.": [
        node("n1", "whole"),
        sharing(replicas=4, devices={"gpus": [5]}),
        *pods(1),
    ],
    "MigOn: has MIG on on 1 of 1 GPU; set migMode: Auto in policy default, which has Keep.": [
        node("n1", ""),
        sharing(replicas=4),
        *pods(1),
    ],
    "MigOff: has MIG off on 1 of 1 GPU; a SharingPolicy shares them whole, so only migMode: Auto "
    "turns it on.": [
        node("n1", "whole"),
        sharing(replicas=4),
        policy(migMode="Enable"),
        pod("p", "1g.10gb"),
    ],
    "NoManagedNode: has no such slices, and no PartitionPolicy selects it to carve them.": [
        node("n1", ""),
        policy(nodeSelector={"matchLabels": {"pool": "other"}}),
        sharing(replicas=4, devices=SMALL),
        *pods(1),
    ],
}


@pytest.mark.parametrize("expected", WAITS)
def test_a_pod_is_told_why_it_gets_no_share(expected):
    world = World(*WAITS[expected])
    assert cause(world.run(60)) == expected
    assert (world.created, world.destroyed) == ([], [])


def test_a_profile_is_carved_unshared_on_the_gpu_that_does_not_share_it():
    rule = sharing(replicas=4, devices={"gpus": [0], **SMALL})
    world = World(
        node("n1", "1g.10gb@0", ""),
        rule,
        pod("p", "1g.10gb"),
        pod("q", "7g.80gb", age=0, priority=-1),
    )
    assert placed(world.plan()) == {"p": "n1 1:1g.10gb@6", "q": "n1 0:7g.80gb@0"}


@pytest.mark.parametrize(
    "partition", [policy(dryRun=True), policy(nodeSelector={"matchLabels": {"pool": "other"}})]
)
def test_shares_are_planned_where_nothing_may_be_carved(partition):
    world = World(node("n1", "whole"), partition, sharing(replicas=2), *pods(3))
    assert shares(world.plan()).keys() == {"p0", "p1"}
    assert cause(world.settle()).startswith("Full: has 0 of 2 shares free")
    assert world.writes == 1


def test_under_auto_a_shared_gpu_follows_demand_both_ways():
    world = World(
        node("n1", "whole"), policy(migMode="Auto"), sharing(replicas=4), pod("a", "1g.10gb")
    )
    world.run(3600)
    assert world.where("a") == "n1"
    world.delete("a")
    world.add(*pods(4))
    world.settle()
    assert [world.where(name) for name in world.pods] == ["n1"] * 4


def test_keep_ready_counts_shared_slices():
    world = World(
        node("n1", ""), policy(keepReady={"1g.10gb": 2}), sharing(replicas=4, devices=SMALL)
    )
    world.run(3600)
    assert len(world.created) == 2


@pytest.mark.parametrize("gpu", ["whole=team/old", "1g.10gb@0=team/old"])
def test_a_pod_is_told_who_uses_the_gpu_that_is_yet_to_be_shared(gpu):
    world = World(node("n1", gpu), policy(migMode="Auto"), sharing(replicas=4), *pods(1))

    message = told(world.plan())

    assert message.startswith("Full: ")
    assert "has no such share yet, and the pod needs 1. Pods that asked for" in message
    assert message.endswith("GPU 0 (pod old).")


def test_that_gpu_is_named_also_beside_one_that_has_shares():
    world = World(node("n1", "whole=team/old", "whole"), sharing(replicas=1), *pods(1, shares=2))

    message = told(world.plan())

    assert "1 of 1 share free, and the pod needs 2" in message
    assert message.endswith("use 1 GPU that could offer them. In the way: GPU 0 (pod old).")
