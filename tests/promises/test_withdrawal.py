"""Promise 2: no pod is on its way to a slice that is taken away.

The world fails a test at any refused pod, and at anything advertised that does not exist.
"""

import pytest

from tests.promises.hardware import DESTROY, DESTROY_COMPUTE, resource
from tests.promises.world import LARGE, MEDIUM, SMALL, installed
from tests.support.apiserver import EPOCH

ONE = f"{SMALL}@0"


def milliseconds(*bounds):
    return [count / 1000 for count in range(*bounds)]


def test_a_slice_is_held_unhealthy_and_uncounted_before_it_is_destroyed():
    with installed([ONE]) as world:
        node = world.node
        uuid = node.hardware.uuid(0, ONE)
        hang = node.hardware.hang(DESTROY_COMPUTE, 0)
        node.order("")

        world.until(lambda: hang.callers)

        assert [pod.ids for pod in node.kubelet.pods.values() if pod.placeholder] == [[uuid]]
        assert node.kubelet.manager.listed[resource(SMALL)] == {uuid: False}
        assert node.allocatable(SMALL) == 0


@pytest.mark.parametrize("spare", ["", ONE], ids=["alone", "beside-a-spare"])
def test_a_pod_that_arrives_at_any_moment_of_a_withdrawal_wins_or_waits(spare):
    outcomes = set()
    for delay in [*milliseconds(0, 64, 8), 0.2, 3.4]:
        with installed([ONE, spare], tick_seconds=0.02) as world:
            world.node.order("", spare)
            world.run(delay)
            pod = world.submit(SMALL, cuda=True)
            world.run(4)
            assert world.runs(pod) or not spare
            outcomes.add(world.node.hardware.layout(0))
    assert outcomes == {ONE, ""}


def test_a_pod_that_is_placed_but_bound_only_later_keeps_its_slice():
    with installed([ONE]) as world:
        world.scheduler.hold_binds()
        pod = world.submit(SMALL)
        world.until(lambda: pod in world.scheduler.in_flight)
        world.node.order("")
        world.run(8)
        error = world.node.annotation("status-error-0")

        world.scheduler.release_binds()

        world.until(lambda: world.runs(pod))
        assert "got no devices in 5 s: no room" in error


def test_a_placeholder_that_the_kubelet_gives_another_slice_withdraws_nothing():
    with installed([ONE, ONE]) as world:
        spare = world.node.hardware.uuid(1, ONE)
        world.node.kubelet.manager.aligned = {spare}
        world.scheduler.hold_binds()
        pod = world.submit(SMALL)
        world.until(lambda: pod in world.scheduler.in_flight)
        world.node.order("", ONE)
        world.run(0.4)
        error = world.node.annotation("status-error-0")

        world.scheduler.release_binds()

        world.until(lambda: world.runs(pod))
        assert "gave the placeholder pod other devices" in error


@pytest.mark.parametrize("obstacle", ["stalled scheduler", "quota"])
def test_without_a_placeholder_nothing_is_withdrawn_and_status_says_why(obstacle):
    with installed([ONE]) as world:
        if obstacle == "quota":
            world.api.refuses_placeholders = True
        else:
            world.scheduler.process.freeze()
        world.node.order("")

        world.until(lambda: obstacle.split()[-1] in (world.node.annotation("status-error-0") or ""))

        assert (world.node.allocatable(SMALL), world.node.hardware.attempts) == (1, [])


def test_nothing_is_destroyed_until_the_node_shows_the_lower_count():
    with installed([ONE]) as world:
        world.node.order("")
        world.until(lambda: world.saw("admits reslice-placeholder"))
        world.api.set_down(True)
        world.run(3)
        assert not world.node.hardware.attempts

        world.api.set_down(False)

        world.until(lambda: world.node.hardware.done(DESTROY))


def test_the_placeholder_stays_until_a_scheduler_that_lags_has_seen_the_lower_count():
    with installed([ONE]) as world:
        world.api.lag["scheduler's nodes"] = 3.25
        world.node.order("")
        world.until(lambda: world.node.hardware.done(DESTROY))
        pod = world.submit(SMALL)

        world.run(5)

        assert not world.placeholders()
        assert "nodeName" not in world.pods()[pod]["spec"]


def test_the_placeholder_outlasts_a_slow_destroy_but_not_a_hung_one():
    with installed([ONE]) as world:
        world.node.hardware.hang(DESTROY_COMPUTE, 0)
        world.node.order("")
        world.until(world.placeholders)
        [name] = world.placeholders()

        assert world.until(lambda: world.saw(f"DELETE pods {name}"), within=4) > 3


def test_every_resource_that_the_gpus_could_offer_is_registered_from_the_start():
    """The kubelet would start a pod that asks for another one without any device."""
    with installed([""]) as world:
        profiles = SMALL, MEDIUM, LARGE, "whole"

        assert set(map(resource, profiles)) <= world.node.kubelet.manager.endpoints.keys()


def test_a_new_slice_is_counted_only_once_the_kubelet_has_it():
    with installed([""]) as world:
        world.node.kubelet.manager.list_lag = 2

        world.running(SMALL)


def test_a_slice_stays_off_offer_while_it_is_destroyed_although_the_spec_wants_it_again():
    with installed([ONE]) as world:
        node = world.node
        hang = node.hardware.hang(DESTROY_COMPUTE, 0)
        node.order("")
        world.until(lambda: hang.callers)
        node.order(ONE)
        pod = world.submit(SMALL)
        world.run(8)
        assert not node.offered(SMALL)

        node.hardware.heal()

        world.until(lambda: world.runs(pod))


def test_a_stopping_agent_fails_no_pod_that_arrives_meanwhile():
    outcomes = set()
    for delay in [*milliseconds(-12, 12, 4), 0.2, 0.4]:
        with installed([ONE]) as world:
            world.later(0.1, world.node.agent.cancel)
            world.run(0.1 + delay)
            pod = world.submit(SMALL)
            world.run(0.1)
            outcomes.add("nodeName" in world.pods()[pod]["spec"])
            world.until(lambda world=world, pod=pod: world.runs(pod))
    assert outcomes == {True, False}


def test_no_status_report_gives_the_scheduler_the_devices_of_an_agent_that_is_closing():
    for lead in milliseconds(230, 300, 5):
        with installed([ONE]) as world:
            node = world.node
            world.api.patch(
                "nodes", "n1", {"status": {"capacity": {f"nvidia.com/mig-{SMALL}": "9"}}}
            )
            world.until(lambda node=node: "9" not in node.raw["status"]["capacity"].values(), 11)
            world.run(10 - lead)

            node.agent.stop()

            world.until(lambda node=node: not node.allocatable(SMALL), within=12)
            pod = world.submit(SMALL)
            world.until(lambda world=world, pod=pod: world.runs(pod))


@pytest.mark.parametrize("tick_seconds", [1, 3600])
def test_where_a_report_can_come_at_any_time_no_waiting_pod_is_bound_on_it(tick_seconds):
    with installed([ONE], tick_seconds=tick_seconds) as world:
        node = world.node
        node.agent.stop()
        world.until(lambda: not node.allocatable(SMALL), within=12)
        pod = world.submit(SMALL)
        world.until(lambda: not node.offered(SMALL))
        node.agent.process.freeze(2)

        restored = {"allocatable": {f"nvidia.com/mig-{SMALL}": "1"}}
        for _ in range(15):
            world.api.patch("nodes", "n1", {"status": restored})
            world.run(0.1)

        world.until(lambda: not node.agent.alive)
        assert node.annotation("refused-binds") is None
        world.until(lambda: world.runs(pod), within=20)


def test_pods_that_a_stop_refused_are_soon_free_to_bind_although_the_agent_dies():
    with installed([ONE], tick_seconds=3600) as world:
        node = world.node
        world.submit(SMALL, count=5)
        node.agent.stop()
        world.until(lambda: node.annotation("refused-binds"), within=15)
        node.agent.kill()

        lapses_at = int(node.annotation("refused-binds").partition("@")[2])
        assert 8 < lapses_at - (EPOCH + world.loop.now) <= 15


def test_an_agent_that_makes_way_for_a_new_driver_waits_for_no_report():
    with installed([ONE], tick_seconds=3600) as world:
        labels = {"nvidia.com/gpu.deploy.device-plugin": "paused-for-driver-upgrade"}
        world.api.patch("nodes", "n1", {"metadata": {"labels": labels}})
        world.run(0.1)

        world.node.agent.stop()

        world.until(lambda: not world.node.agent.alive, within=0.5)


@pytest.mark.parametrize(("outage", "behind"), [(2, 20), (30, 50)])
def test_the_placeholder_outlasts_a_schedulers_slow_return_from_an_outage(outage, behind):
    with installed([ONE]) as world:
        world.api.set_down(True)
        world.node.order("")
        world.node.agent.kill()
        world.run(outage)
        world.api.lag["scheduler's nodes"] = behind
        world.api.set_down(False)
        world.until(lambda: not world.node.hardware.layout(0))
        pod = world.submit(SMALL)

        world.until(lambda: not world.placeholders(), within=70)

        world.run(2)
        assert "nodeName" not in world.pods()[pod]["spec"]


def test_the_placeholder_outlasts_a_stall_of_the_scheduler():
    """On waking, it takes in the pods before the Node."""
    with installed([ONE]) as world:
        world.node.order("")
        world.until(lambda: world.saw("admits reslice-placeholder"))
        world.scheduler.process.freeze()
        world.api.lag["scheduler's nodes"] = 11
        world.run(10)
        pod = world.submit(SMALL)

        world.scheduler.process.thaw()

        world.until(lambda: not world.placeholders())
        world.run(2)
        assert "nodeName" not in world.pods()[pod]["spec"]
        assert not world.node.hardware.layout(0)


def test_a_quota_for_one_pod_does_not_keep_the_placeholder():
    with installed([ONE]) as world:
        world.node.order("")
        world.until(world.placeholders)
        world.api.refuses_placeholders = True

        world.until(lambda: not world.placeholders(), within=5)

        assert not world.node.hardware.layout(0)


def test_a_slice_with_media_engines_is_served_and_withdrawn_under_its_dotted_name():
    with installed([""]) as world:
        pod = world.running(f"{SMALL}+me")
        assert len(world.node.offered("nvidia.com/mig-1g.6gb.me")) == 1
        world.finish(pod)

        world.running(LARGE)

        assert not world.node.offered("nvidia.com/mig-1g.6gb.me")
