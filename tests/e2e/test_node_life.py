"""A node joins, is taken over, is meddled with and reboots."""

from concurrent.futures import ThreadPoolExecutor

import pynvml
import pytest

from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.support.stage import CREATE, CREATE_COMPUTE, DESTROY
from tests.support.tinyplugin import TinyPlugin

pytestmark = pytest.mark.cluster

H100 = "H100-80GB-SXM"


def existing(node):
    gpus = range(node.machine.gpu_count())
    return {uuid for gpu in gpus for uuid in node.machine.instances(gpu).values()}


def test_a_node_that_joins_before_its_policy_offers_nothing_and_switches_under_no_pod(stage):
    node = stage.add_node(SimulatedGpu(H100, mig=False), status_seconds=0.2)
    whole = stage.container("main", resources={"limits": {"nvidia.com/gpu": 1}})
    stage.submit("whole", containers=[whole])
    stage.submit("slice", "1g.10gb")
    node.await_passes(2)
    assert (node.offered(), node.allocatable(), node.machine.changes()) == (set(), {}, [])

    stage.policy(migMode="Enable")

    wait_until(lambda: stage.is_running("whole") or stage.is_running("slice"), "a pod to run")
    if stage.is_running("whole"):  # Either may be first.
        stage.await_event("slice", "MigOff")
        node.await_passes(2)
        assert node.machine.changes() == []
        stage.delete("whole")
    stage.await_running("slice")
    assert node.offered() == existing(node) == set(node.devices("slice"))


def test_short_pods_that_come_three_at_a_time_all_finish_although_the_status_lags(stage):
    stage.add_node(SimulatedGpu("A100-40GB"), real=True, status_seconds=10)
    stage.policy()

    def unfinished():
        statuses = [pod["status"] for pod in stage.client.get(stage.pods_path)["items"]]
        assert [status for status in statuses if status["phase"] == "Failed"] == []
        return sum(status["phase"] != "Succeeded" for status in statuses)

    for number in range(7):
        wait_until(lambda: unfinished() < 3, "a pod to finish")
        brief = stage.container("main", "1g.5gb", args=["sleep", "0.2"])
        stage.submit(f"short-{number}", containers=[brief])

    wait_until(lambda: not unfinished(), "all seven to finish")


@pytest.mark.parametrize(
    ("resource", "offers"),
    [("nvidia.com/mig-1g.10gb", 2), ("nvidia.com/gpu", 1)],
    ids=["mixed", "single"],
)
def test_a_busy_node_is_taken_over_with_no_nvml_write_and_no_restart(stage, resource, offers):
    gpu = SimulatedGpu(H100, instances=["1g.10gb@0", "1g.10gb@1"])
    node = stage.add_node(gpu, real=True, start=False, status_seconds=0.2)
    busy, idle = node.machine.instances(0).values()
    plugin = TinyPlugin(node.kubelet.kubelet_dir / "device-plugins", resource)
    stage.stack.callback(plugin.stop)
    plugin.on_preference = lambda: [busy]
    plugin.register()
    plugin.send([busy, idle])
    stage.run("old", containers=[stage.container("main", resources={"limits": {resource: 1}})])
    containers = stage.pod("old")["status"]["containerStatuses"]

    plugin.stop()
    node.await_allocatable({})
    node.start_agent()
    stage.policy()

    node.await_annotation("status-gpu-0", "1g.10gb@0=used,1g.10gb@1=free")
    node.await_allocatable({"mig-1g.10gb": offers})
    stage.submit("new", "1g.10gb")
    assert node.devices("new") == [idle]
    node.await_done()
    assert node.machine.changes() == []
    assert stage.pod("old")["status"]["containerStatuses"] == containers


def test_a_restarted_kubelet_that_lists_no_pods_yet_costs_no_pod_its_slice(stage, planner):
    planner.stop()
    node = stage.add_node(SimulatedGpu(H100, instances=["1g.10gb@0"]), status_seconds=0.2)
    node.annotate(spec_gpu_0="1g.10gb@0")
    stage.run("notebook", "1g.10gb")

    node.kubelet.restart_kubelet()
    node.annotate(spec_gpu_0="", spec_plan="by-hand")

    node.await_done()
    wait_until(lambda: node.offered() == existing(node), "the agent to register again")
    node.await_passes(2)
    assert (node.machine.changes(), stage.placeholders()) == ([], [])
    assert node.annotation("status-gpu-0") == "1g.10gb@0=used"


def test_a_half_made_instance_is_offered_neither_by_its_maker_nor_by_the_next_agent(stage):
    node = stage.add_node(SimulatedGpu(H100), status_seconds=0.2)
    stage.policy()
    node.machine.trouble.fail(CREATE_COMPUTE, pynvml.NVML_ERROR_UNKNOWN)
    node.machine.trouble.hold(CREATE_COMPUTE)
    stage.submit("api", "2g.20gb")

    for _ in range(2):
        wait_until(lambda: node.machine.trouble.is_held(CREATE_COMPUTE), "a half-made instance")
        node.await_passes(2)
        assert (node.offered(), node.allocatable()) == (set(), {})
        node.stop_agent()
        node.start_agent()

    node.machine.trouble.release(CREATE_COMPUTE)
    stage.await_running("api")
    assert list(node.machine.instances(0).values()) == node.devices("api")
    assert [c.call for c in node.machine.changes() if c.status] == [CREATE_COMPUTE]


def test_a_slice_removed_by_hand_is_rebuilt_and_one_split_by_hand_is_left_alone(stage):
    node = stage.add_node(SimulatedGpu(H100, instances=["1g.10gb@0", "2g.20gb@2"]))
    stage.policy()
    node.await_done()
    node.await_allocatable({"mig-1g.10gb": 1, "mig-2g.20gb": 1})
    node.machine.trouble.hold(CREATE)

    node.machine.remove_instance(0, "2g.20gb@2")
    node.wake_agent()

    wait_until(lambda: node.machine.trouble.is_held(CREATE), "the agent to rebuild the slice")
    assert (node.offered(), node.allocatable()) == (existing(node), {"mig-1g.10gb": 1})
    node.machine.trouble.heal()
    node.await_allocatable({"mig-1g.10gb": 1, "mig-2g.20gb": 1})
    sound = existing(node)

    node.machine.add_instance(0, "3g.40gb@4", compute="partial")
    node.wake_agent()

    node.await_complaint("status-gpu-0", "3g.40gb@4=")
    stage.submit("large", "7g.80gb")
    stage.await_event("large", "Full", "In the way: 3g.40gb@4")
    node.await_passes(2)
    assert (node.offered(), node.done(DESTROY)) == (sound, [])
    node.machine.remove_instance(0, "3g.40gb@4")
    node.wake_agent()
    stage.await_running("large")


def test_after_a_reboot_the_layout_is_rebuilt_and_only_what_exists_is_offered(stage):
    """Each node has an A100, which remembers MIG mode, and an H100, which forgets it."""
    layouts = {"A100-40GB": ["2g.10gb@0", "3g.20gb@4"], H100: ["2g.20gb@0", "3g.40gb@4"]}
    profiles = [instance.partition("@")[0] for layout in layouts.values() for instance in layout]
    gpus = [SimulatedGpu(model, instances=layout) for model, layout in layouts.items()]
    stage.policy()

    def fill(node, generation):
        names = [f"{node.name}-{generation}-{number}" for number in range(len(profiles))]
        for name, profile in zip(names, profiles, strict=True):
            stage.submit(name, profile, nodeSelector={"kubernetes.io/hostname": node.name})
        stage.await_running(*names)
        return names

    def live_through_reboot(node, new_uuids):
        node.start_agent()
        old_pods, old_uuids = fill(node, "old"), existing(node)
        node.await_done()
        node.machine.trouble.hold(CREATE)

        node.reboot(new_uuids)

        wait_until(lambda: node.machine.trouble.is_held(CREATE), "the agent to rebuild the layout")
        assert (node.offered(), node.allocatable()) == (set(), {})
        node.machine.trouble.heal()
        given = {uuid for name in fill(node, "new") for uuid in node.devices(name)}
        assert [list(node.machine.instances(gpu)) for gpu in (0, 1)] == list(layouts.values())
        assert given == node.offered() == existing(node)
        assert given & old_uuids == (set() if new_uuids else old_uuids)
        assert {stage.pod(n)["status"]["reason"] for n in old_pods} == {"UnexpectedAdmissionError"}
        for name in old_pods:
            stage.await_event(name, "NotReplaced", "nothing will replace it")

    nodes = [stage.add_node(*gpus, real=True, start=False) for _ in range(2)]
    with ThreadPoolExecutor() as pool:  # The real kubelet takes 10 s to report the failed pods.
        list(pool.map(live_through_reboot, nodes, [False, True]))
