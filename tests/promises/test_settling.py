"""Promises 5 to 8, each in its plainest case. The state machine mixes them with faults."""

from tests.promises import promises
from tests.promises.world import LARGE, MEDIUM, SMALL, installed

LAYOUT = f"{SMALL}@0 {MEDIUM}@2"


def test_installing_adopts_every_gpu_as_it_is():
    with installed([LAYOUT, "whole", ""]) as world:
        world.run(10)

        promises.require(promises.installing_changes_no_gpu, world)


def test_a_dead_node_holds_up_no_pod_that_fits_on_another():
    with installed([""], [""]) as world:
        dead, sound = world.nodes
        dead.agent.restart_seconds = None
        dead.agent.kill()
        world.submit(LARGE)
        world.until(lambda: dead.annotation("spec-gpu-0"))

        world.run(35)

        promises.require(promises.no_node_holds_up_another, world, [sound])


def test_a_pod_that_finds_no_room_is_told_why():
    with installed([LAYOUT]) as world:
        world.running(SMALL)
        pod = world.submit(LARGE)

        world.run(5)

        assert not world.runs(pod)
        promises.require(promises.every_waiting_pod_is_told_why, world, world.nodes)


def test_nothing_is_written_once_a_carve_is_over():
    with installed([LAYOUT]) as world:
        world.running(LARGE)
        world.run(10)
        since = world.loop.now

        world.run(promises.QUIET_SECONDS)

        promises.require(promises.nothing_is_written, world, since)
