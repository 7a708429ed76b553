"""The planning tests' world reports its devices as an agent does."""

from reslice.model.annotations.devices import Step
from reslice.model.device_status import devices_of
from reslice.model.layouts import Instance, Slice
from tests.support.builders import START, World, node, pod

SMALL = "1g.10gb"


def device(world, text):
    return devices_of(world.node("n1"), ()).device(Slice(0, Instance.parse(text)))


def test_a_holder_is_named_by_its_uid_unless_the_agent_is_the_released_one():
    objects = [(node("n1", f"{SMALL}@0"), pod("a", SMALL)) for _ in range(2)]
    world, released = World(*objects[0]), World(*objects[1], released_agent=True)
    world.settle()
    released.settle()
    assert device(world, f"{SMALL}@0").holders == {"uid-a": 1}
    assert (released.where("a"), released.node("n1").status.devices) == ("n1", None)


def test_a_pod_is_accounted_for_only_once_it_holds_all_its_slices():
    world = World(node("n1", f"{SMALL}@0,{SMALL}@1"), pod("a", SMALL, SMALL))
    world.bind("a", "n1", admitted=True)
    (subject,), accounted = world.snapshot().pods, []
    for start in range(2):
        world.hold("n1", 0, f"{SMALL}@{start}", "team/a")
        accounted.append(subject.uid in world.node("n1").status.devices.pods)
    assert accounted == [False, True]


def test_a_drained_device_is_off_offer_after_the_agents_pass():
    world = World(node("n1", f"{SMALL}@0=team/a", notes={"spec-drain-0": f"{SMALL}@0"}))
    world.report("n1")
    assert device(world, f"{SMALL}@0").offered
    world.comply()
    assert not device(world, f"{SMALL}@0").offered


def test_each_pass_counts_a_failure_up_to_three_and_a_success_ends_it():
    world = World(node("n1", ""), pod("a", "7g.80gb"))
    world.failing["n1", 0] = "cannot create it: Unknown Error"
    world.write()
    failures = []
    for _ in range(4):
        world.comply()
        failure = device(world, "7g.80gb@0").failure
        failures.append((failure.step, failure.count, failure.since))
        world.now += 1
    assert failures == [(Step.CREATE, count, START) for count in (1, 2, 3, 3)]
    world.failing.clear()
    world.comply()
    assert world.node("n1").status.devices.failures == {}
