"""A running planner makes no plan while nothing changes, so a plan has to name its deadlines."""

from reslice.planning.preemption.search import LEAVING_SECONDS
from reslice.planning.strategies import STARVING_SECONDS
from reslice.planning.strategies.ordered import FIRM_SECONDS
from tests.support.builders import START, World, node, pod, policy
from tests.support.evicting import EvictingWorld, movable, urgent
from tests.support.gating import GatedWorld, gated


def test_a_hold_begins_to_drain_when_it_turns_firm():
    large = gated("large", "7g.80gb", age=FIRM_SECONDS - 100)
    world = GatedWorld(policy(ordered=True), node("n1", "3g.40gb@4=team/x"), large)
    decided = world.settle()
    assert decided.holds
    assert not world.note("n1", "spec-drain-0")
    assert decided.review_at == START + 100
    world.now += 100
    world.settle()
    assert world.note("n1", "spec-drain-0") == "3g.40gb@4"


def test_space_that_opens_at_once_is_held_when_its_pod_begins_to_starve():
    first, rival = pod("first", "3g.40gb", age=STARVING_SECONDS - 100), pod("rival", "4g.40gb")
    full = node("n1", "4g.40gb@0=team/x,3g.40gb@4=split")
    world = World(policy(ordered=True), full, first, rival)
    decided = world.settle()
    assert (decided.holds, decided.review_at) == ((), START + 100)
    world.now += 100
    assert [hold.pod.name for hold in world.plan().holds] == ["first"]


def test_a_terminating_pod_is_waited_for_once_its_end_is_near():
    gpus, blocker = node("n1", "3g.40gb@4=team/x"), movable("x", "n1", "3g.40gb")
    world = EvictingWorld(policy(eviction="Preempt"), gpus, blocker, urgent("a", "7g.80gb"))
    world.terminate("x", LEAVING_SECONDS + 80)
    decided = world.settle()
    assert (decided.holds, decided.review_at) == ((), START + 80)
    world.now += 80
    assert [hold.victims for hold in world.plan().holds] == [("uid-x",)]


def test_a_failure_is_forgotten_on_time():
    world = World(node("n1", ""), pod("a", "7g.80gb"))
    world.jammed.add(("n1", 0, "7g.80gb@0"))
    world.run(100)
    world.delete("a")
    decided = world.run(30)
    assert decided.review_at == decided.retries.gpus["n1"][0].until
    world.now = decided.review_at
    assert not world.plan().retries.gpus
