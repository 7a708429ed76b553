"""What the real agent says of each device, as the planner reads it."""

import pynvml
import pytest

from reslice.model.annotations import MAX_FAILURES, DeviceStatus, Step
from reslice.model.device_status import devices_of
from reslice.model.layouts import WHOLE, Instance, Slice
from reslice.model.nodes import parse_node
from tests.promises.hardware import CREATE, DESTROY_COMPUTE
from tests.promises.test_sharing import SHARED, shared
from tests.promises.world import LARGE, SMALL, installed

ONE = f"{SMALL}@0"
PLACE = Slice(0, Instance.parse(ONE))


def devices(world):
    return devices_of(parse_node(world.node.raw), ())


def uid(world, name):
    return world.api.get("pods", name)["metadata"]["uid"]


def is_accounted_for(world, name):
    return uid(world, name) in devices(world).report.pods


@pytest.mark.parametrize("init", [False, True])
@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_holder_is_named_until_it_ends(init, has_checkpoint):
    with installed([ONE]) as world:
        world.node.kubelet.manager.keeps_checkpoint = has_checkpoint
        assert devices(world).device(PLACE) == DeviceStatus("free")
        pod = world.running(SMALL, init=init)
        world.until(lambda: is_accounted_for(world, pod), within=1)
        assert devices(world).device(PLACE) == DeviceStatus("used", {uid(world, pod): 1})
        world.finish(pod)
        world.until(lambda: devices(world).device(PLACE) == DeviceStatus("free"))


def test_every_sharer_is_named_with_its_shares():
    with installed(["whole"]) as world:
        shared(world, 5, {"shareMiB": 4500})
        pods = {uid(world, world.running(SHARED, count)): count for count in (1, 3)}
        world.run(1)
        assert devices(world).device(Slice(0, WHOLE)).holders == pods


def test_a_pod_whose_device_has_vanished_is_still_accounted_for():
    with installed([ONE]) as world:
        pod = world.running(SMALL)
        world.node.hardware.lose(0)
        world.run(10)
        assert devices(world).device(PLACE).holders == {}
        assert is_accounted_for(world, pod)


def test_a_bound_pod_is_not_accounted_for_before_the_kubelet_has_served_it():
    with installed([ONE]) as world:
        world.api.lag["kubelet"] = 5
        pod = world.submit(SMALL)
        assert not world.run(4, until=lambda: is_accounted_for(world, pod))
        assert world.api.get("pods", pod)["spec"]["nodeName"] == "n1"
        world.until(lambda: is_accounted_for(world, pod))


def test_a_drained_slice_is_off_offer_only_once_kubelet_and_scheduler_know():
    with installed([ONE]) as world:
        node, pod = world.node, world.running(SMALL)
        node.order(ONE, drain=ONE)
        world.until(lambda: not devices(world).device(PLACE).offered, within=1)
        assert not node.offered(SMALL)
        assert not node.allocatable(SMALL)
        assert devices(world).device(PLACE).holders == {uid(world, pod): 1}
        node.order(ONE)
        world.until(lambda: devices(world).device(PLACE).offered)


def test_a_placeholder_holds_the_slice_that_it_withdraws():
    with installed([ONE]) as world:
        world.node.hardware.hang(DESTROY_COMPUTE, 0)
        world.node.order("")
        world.until(lambda: not devices(world).device(PLACE).offered)
        (holder,) = devices(world).device(PLACE).holders
        assert holder in {uid(world, name) for name in world.placeholders()}


@pytest.mark.parametrize(
    ("call", "step", "instance"),
    [(CREATE, Step.CREATE, f"{LARGE}@0"), (DESTROY_COMPUTE, Step.DESTROY, ONE)],
)
def test_a_failing_step_is_counted_up_to_a_limit_and_forgotten_once_it_works(call, step, instance):
    with installed([ONE]) as world:
        place, seen = Slice(0, Instance.parse(instance)), []
        world.node.hardware.fail(call, 0, pynvml.NVML_ERROR_UNKNOWN)
        world.node.order(f"{LARGE}@0")

        def note():
            if (failures := devices(world).report.failures) and failures not in seen:
                seen.append(failures)

        world.run(60, until=note)
        first = seen[0][place]
        counts = range(1, MAX_FAILURES + 1)
        assert seen == [{place: first.model_copy(update={"count": count})} for count in counts]
        assert first.step == step

        world.node.hardware.heal()
        world.until(lambda: not devices(world).report.failures, within=70)
        assert world.node.annotation("status-gpu-0") == f"{LARGE}@0=free"
