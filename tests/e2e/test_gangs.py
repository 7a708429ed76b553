"""Gangs, queues and autoscalers, played on the real API server, scheduler and kubelet."""

from contextlib import ExitStack

import pytest

from reslice.kube.lease import LEASES
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.cli.saved import as_json
from tests.support import gangs, players
from tests.support.gangs import HOST, RACK

pytestmark = pytest.mark.cluster

G3, G7 = "3g.40gb", "7g.80gb"
H100 = SimulatedGpu("H100-80GB-SXM")
GROUPS = (
    *("scheduling.volcano.sh", "batch.volcano.sh", "scheduling.x-k8s.io"),
    *("scheduling.run.ai", "kueue.x-k8s.io", "karpenter.sh"),
)


@pytest.fixture(scope="module")
def late_apis(plane, planner):
    """They are installed while the planner runs."""
    planner.start()
    log = plane.root / "planner.log"
    wait_until(lambda: plane.client.get(LEASES)["items"], "the planner to lead")
    with ExitStack() as stack:
        before = len(log.read_text())
        players.install(plane.client, stack, *GROUPS)
        # Each round finds all that is installed by then, and these come last.
        wait_until(lambda: "nodeclaims" in log.read_text()[before:], "the planner to find them")
        yield


@pytest.fixture
def stage(late_apis, stage):
    stage.policy()
    return stage


YUNIKORN = {
    "yunikorn.apache.org/task-group-name": "workers",
    "yunikorn.apache.org/task-groups": '[{"name": "workers", "minMember": 4}]',
    "yunikorn.apache.org/placeholder": "true",
}
SYSTEMS = {
    "coscheduler": (gangs.coscheduled("g", 4, G3)[0], {"scheduling.x-k8s.io/pod-group": "g"}, {}),
    "kai-scheduler": (
        gangs.of_kind("scheduling.run.ai/v2alpha2", "PodGroup", "g", {"minMember": 4}),
        {},
        {"pod-group-name": "g"},
    ),
    "yunikorn": (None, {"applicationId": "g"}, YUNIKORN),
}
"""By scheduler: the group's object, and the labels and annotations of its pods."""


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_gang_waits_as_one_and_runs_when_its_second_gpu_is_free(stage, system):
    node = stage.add_node(H100, H100, real=True)
    stage.start_webhook()
    stage.run("busy", G7)
    group, labels, notes = SYSTEMS[system]
    if group:
        players.create(stage, group)
    scheduler = players.GangScheduler(stage, [f"g-{at}" for at in range(4)])
    for name in scheduler.names:
        players.submit(stage, name, G3, labels, notes, schedulerName=system)

    for name in scheduler.names:
        stage.await_event(
            name, "NoRoomForGang", "4 pods at once (4 x 3g.40gb), and there is room for 2"
        )
    assert not scheduler.step()
    assert node.allocatable().get(f"mig-{G3}", 0) == 0

    stage.delete("busy")
    wait_until(scheduler.step, "the gang to be bound")
    stage.await_running(*scheduler.names)
    assert len({device for name in scheduler.names for device in node.devices(name)}) == 4


def test_so_does_one_without_any_mark_run_after_its_scheduler_has_left_slices_unused(stage):
    stage.add_node(H100, H100, real=True)
    stage.start_webhook()
    stage.run("busy", G7)
    scheduler = players.GangScheduler(stage, [f"g-{at}" for at in range(4)])
    for name in scheduler.names:
        players.submit(stage, name, G3, schedulerName="home-made")
    wait_until(lambda: not stage.pod("g-0")["spec"].get("schedulingGates"), "a gate to open")
    assert not scheduler.step()
    stage.await_event("g-0", "SliceNotTaken")

    stage.delete("busy")

    wait_until(scheduler.step, "the gang to be bound")
    stage.await_running(*scheduler.names)


def test_volcano_admits_a_job_once_its_slices_are_carved(stage):
    node = stage.add_node(H100, H100, real=True)
    stage.start_webhook()
    players.create(stage, gangs.volcano_queue())
    players.create(stage, gangs.volcano_group("malformed", 2) | {"spec": {"minMember": "two"}})
    volcano = players.Volcano(stage, "train", 3, G3)

    wait_until(volcano.step, "Volcano to admit and bind the job")

    stage.await_running(*volcano.scheduler.names)
    assert node.allocatable() == {f"mig-{G3}": 3}
    assert "Ignoring malformed" in (stage.plane.root / "planner.log").read_text()
    warnings = as_json("plan", "--kubeconfig", stage.plane.kubeconfig)["warnings"]
    assert any(it.startswith(f"Ignored PodGroup {stage.namespace}/malformed") for it in warnings)


def test_kueue_finds_its_slices_in_one_rack_and_they_are_kept_for_its_pods(stage):
    small, *rack = [stage.add_node(H100, real=at == 1) for at in range(3)]
    for node in small, *rack:
        labels = {HOST: node.name, RACK: "a" if node is small else "b"}
        node.patch({"metadata": {"labels": labels}})
    for raw in *gangs.kueue_queues(), gangs.workload("poor", 1, G7, message=gangs.NO_QUOTA):
        players.create(stage, raw)
    kueue = players.Kueue(stage, "train", 4, G3)

    wait_until(kueue.step, "Kueue to admit the Workload")
    stage.submit("rival", G7, nodeSelector={RACK: "b"})
    stage.await_event("rival", "Full")
    live = "--kubeconfig", stage.plane.kubeconfig
    told = as_json("explain", "workload/train", *live)
    listed = [as_json(command, *live)["gangs"] for command in ("plan", "status")]
    kueue.start()

    stage.await_running(*kueue.names)
    assert (told["state"], told["expected"]) == ("Placed", 4)
    for of_command in listed:
        assert [(it["name"], it["expected"]) for it in of_command] == [(told["name"], 4)]
    assert small.machine.instances(0) == {}
    assert [node.allocatable() for node in rack] == [{f"mig-{G3}": 2}] * 2


def test_a_waiting_pod_is_not_bound_to_a_slice_that_was_carved_for_a_workload(stage):
    node = stage.add_node(H100, real=True)
    node.patch({"metadata": {"labels": {HOST: node.name, RACK: "a"}}})
    stage.run("busy", G7)
    kueue = players.Kueue(stage, "train", 2, G3)
    stage.submit("single", G3)
    stage.await_event("single", "Full")

    stage.delete("busy")

    wait_until(lambda: "reslice-late-binds" in str(stage.pod("single")["status"]), "its refusal")
    wait_until(kueue.step, "Kueue to admit the Workload")
    kueue.start()
    stage.await_running(*kueue.names)


def test_a_node_that_karpenter_launched_for_slices_becomes_initialized(stage):
    node = stage.add_node(H100)
    node.patch({"metadata": {"labels": {"karpenter.sh/nodepool": "gpu"}}})
    claim = gangs.node_claim(node.name, f"nvidia.com/mig-{G3}", "nvidia.com/mig-1g.10gb")
    assert not players.karpenter_counts_as_initialized(stage, claim)

    players.create(stage, claim)

    wait_until(lambda: players.karpenter_counts_as_initialized(stage, claim), "its slices")


def test_the_cluster_autoscaler_may_remove_an_all_mig_node_only_while_it_is_idle(stage):
    node = stage.add_node(H100)
    labels = {"k8s.amazonaws.com/accelerator": "nvidia-h100"}
    node.patch({"metadata": {"labels": labels}, "spec": {"providerID": "aws:///zone/i-1"}})

    stage.run("busy", G7)
    wait_until(lambda: not players.cluster_autoscaler_would_remove(stage, node.name), "the mark")
    stage.delete("busy")
    wait_until(lambda: players.cluster_autoscaler_would_remove(stage, node.name), "it to go")
