"""Younger pods that take the slices which were carved for an older one."""

from reslice.planning.nominations import MOST_NOMINATIONS
from tests.support.builders import World, node, pod


def is_nominated(world):
    return bool(world.pods["old"]["status"].get("nominatedNodeName"))


def refuse(world, times):
    """Each failed scheduling attempt clears the nomination."""
    for _ in range(times):
        world.write()
        world.pods["old"]["status"].pop("nominatedNodeName", None)
    world.write()


def steal(world):
    """A young pod finds the slice while the old one is in the scheduler's back-off."""
    world.add(pod("young", "7g.80gb", age=0))
    world.bind("young", "n1", admitted=True)
    world.hold("n1", 0, "7g.80gb@0", "team/young")
    world.write()
    world.delete("young")


def test_a_pod_whose_nominations_were_used_up_is_nominated_again_once_it_has_lost_a_slice():
    world = World(node("n1", ""), pod("old", "7g.80gb"))
    refuse(world, 3)
    world.comply()
    world.write()
    assert not is_nominated(world)
    steal(world)
    world.write()
    assert is_nominated(world)


def test_the_allowance_outgrows_the_churn():
    world = World(node("n1", ""), pod("old", "7g.80gb"))
    lost = 0
    for _ in range(10):
        refuse(world, 8)
        world.comply()
        if is_nominated(world):
            break
        steal(world)
        lost += 1
    assert (lost, len(world.created)) == (3, 1)


def test_a_pod_that_never_takes_a_slice_is_nominated_a_bounded_number_of_times():
    world = World(node("n1", ""), pod("old", "7g.80gb"))
    for _ in range(8):
        refuse(world, 30)
        world.comply()
        steal(world)
    (old,) = world.snapshot().pods
    assert old.nomination.times == MOST_NOMINATIONS


def test_a_nomination_that_is_cleared_as_the_carve_ends_is_set_again():
    world = World(node("n1", ""), pod("old", "7g.80gb"))
    world.write()
    world.comply()
    refuse(world, 1)
    assert is_nominated(world)
