"""A slice leaves the offer while its pod runs, and that pod may end at any moment."""

import pytest

from tests.promises.world import MEDIUM, SMALL, installed

ONE, TWO = f"{SMALL}@0", f"{SMALL}@0 {SMALL}@1"


@pytest.mark.parametrize(
    ("end", "slow"), [("exit", None), ("force", "kubelet"), ("force", "scheduler's nodes")]
)
def test_a_holder_that_ends_at_any_moment_of_a_drain_fails_no_successor(end, slow):
    outcomes = set()
    for delay in (-0.05, 0.01, 0.02, 0.03, 0.1, 0.27, 0.28, 0.29, 0.3, 0.32, 0.34):
        with installed([ONE]) as world:
            holder = world.running(SMALL)
            world.node.order(ONE)
            successor = world.submit(SMALL)
            world.api.lag[slow] = 0.1
            world.later(0.5, lambda world=world: world.node.order(ONE, drain=ONE))
            world.run(0.5 + delay)
            world.finish(holder) if end == "exit" else world.delete(holder, force=True)
            world.run(1.2)
            outcomes.add(world.runs(successor))
    assert outcomes == {True, False}


@pytest.mark.parametrize("news", ["the API", "the kubelet", "the count"])
def test_a_drain_looks_again_before_it_marks_the_slice(news):
    with installed([ONE]) as world:
        node, holder = world.node, world.running(SMALL)
        world.api.lag["kubelet"] = 1
        node.order(ONE, drain=ONE)
        world.until(lambda: not node.allocatable(SMALL))
        world.run(0.24)
        if news == "the API":
            world.delete(holder, force=True)
        elif news == "the kubelet":
            world.finish(holder)
        else:
            as_by_a_tick = {"allocatable": {f"nvidia.com/mig-{SMALL}": "1"}}
            world.api.patch("nodes", "n1", {"status": as_by_a_tick})

        assert not world.run(0.2, until=lambda: not node.offered(SMALL))


def test_a_mark_is_taken_back_if_the_holder_ends_just_then():
    with installed([ONE]) as world:
        holder = world.running(SMALL)
        world.node.order(ONE, drain=ONE)
        world.until(lambda: not world.node.offered(SMALL))

        world.finish(holder)

        world.until(lambda: world.node.offered(SMALL), within=0.1)


def test_a_drained_slice_is_not_handed_on_between_its_pods_end_and_its_own():
    with installed([ONE]) as world:
        holder = world.running(SMALL)
        world.node.order(ONE, drain=ONE)
        world.until(lambda: not world.node.offered(SMALL))
        world.run(0.1)
        successor = world.submit(SMALL)
        world.finish(holder)
        world.run(2)
        world.node.order(f"{MEDIUM}@0")

        world.until(lambda: world.node.offered(MEDIUM))

        assert not world.runs(successor)
        assert not world.saw("admits reslice-placeholder")


def test_a_draining_slice_hides_no_idle_one_from_the_placeholder():
    with installed([TWO]) as world:
        [place] = world.places_of(world.running(SMALL))
        held = place.split()[-1]
        world.node.order(TWO, drain=held)
        world.until(lambda: world.node.allocatable(SMALL) == 1)
        world.node.order(held, drain=held)

        world.until(lambda: world.node.hardware.layout(0) == held, within=2)


def test_no_drain_starts_while_the_scheduler_may_still_be_returning_from_an_outage():
    with installed([f"{SMALL}@0"]) as world:
        node, holder = world.node, world.running(SMALL)
        heir = world.submit(SMALL)
        world.api.set_down(True)
        node.order(f"{SMALL}@0", drain=f"{SMALL}@0")
        node.agent.kill()
        world.run(2)
        world.api.lag["scheduler's nodes"] = 20
        world.api.set_down(False)
        world.run(5)

        world.finish(holder)

        world.until(lambda: world.runs(heir))


def test_a_stalled_scheduler_puts_a_drain_off():
    with installed([ONE]) as world:
        holder = world.running(SMALL)
        world.scheduler.process.freeze()
        world.node.order(ONE, drain=ONE)
        assert not world.run(5, until=lambda: not world.node.offered(SMALL))
        writes = len(world.writes)
        world.run(20)
        assert len(world.writes) == writes

        world.scheduler.process.thaw()

        world.until(lambda: not world.node.offered(SMALL))
        assert world.runs(holder)
