"""Claims and plain pods on a real scheduler and kubelet, with a containerd that has CDI."""

import pytest

from reslice.kube.api import DRA
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.support.claims import (
    OWN,
    SAME_GPU,
    claim,
    devices,
    of_profile,
    sharing_config,
    template,
    whole_gpus,
)
from tests.support.stage import CREATE, DESTROY

pytestmark = pytest.mark.cluster

H100 = "H100-80GB-SXM"
EMPTY = SimulatedGpu(H100)


def profiles(places):
    return [place.partition("@")[0] for place in places]


def test_a_claim_and_a_plain_pod_get_slices_that_are_carved_for_them_and_carved_anew(stage):
    node = stage.add_dra_node(EMPTY)
    stage.policy()

    stage.claim_for("claiming", of_profile("3g.40gb"))
    stage.run("plain", "1g.10gb")
    stage.await_running("claiming")

    assert profiles(stage.given(node, "claiming")) == ["3g.40gb"]
    assert profiles(stage.given(node, "plain")) == ["1g.10gb"]
    stage.await_opened(node)
    assert node.allocatable() == {}

    stage.claim_for("large", of_profile("7g.80gb"))
    assert "In the way" in stage.await_event("large", "Full")
    stage.delete("claiming", "plain")
    stage.await_running("large")

    assert stage.given(node, "large") == ["7g.80gb@0 on GPU 0"]
    assert len(node.done(CREATE)) == 3
    assert stage.placeholders() == []
    stage.delete("large")
    wait_until(lambda: not any(node.kubelet.cdi_dir.iterdir()), "the CDI specs to go")


def test_requests_that_must_match_lie_on_one_gpu_and_each_container_sees_its_own(stage):
    node = stage.add_dra_node(SimulatedGpu(H100, instances=["1g.10gb@0"]), EMPTY)
    stage.policy()
    stage.run("first", "3g.40gb")
    wanted = of_profile("1g.10gb", count=2), of_profile("2g.20gb"), of_profile("3g.40gb")
    source = stage.create(template("mix", *wanted, constraints=[SAME_GPU]))
    containers = [
        stage.container(f"c{at}", resources={"claims": [{"name": "c0", "request": f"r{at}"}]})
        for at in range(3)
    ]

    stage.submit_with("mixed", source, containers=containers)

    given = [stage.given(node, "mixed", f"c{at}") for at in range(3)]
    assert list(map(profiles, given)) == [["1g.10gb", "1g.10gb"], ["2g.20gb"], ["3g.40gb"]]
    (gpu,) = {place[-1] for places in given for place in places}
    assert not stage.given(node, "first")[0].endswith(gpu)


def test_one_container_sees_the_devices_of_all_its_requests_and_claims(stage):
    node = stage.add_dra_node(EMPTY, SimulatedGpu(H100, mig=False))
    stage.policy()
    slices = stage.create(template("slices", of_profile("1g.10gb"), of_profile("2g.20gb")))

    stage.submit_with("all", slices, stage.create(template("gpu", whole_gpus())))

    assert profiles(stage.given(node, "all")) == ["1g.10gb", "2g.20gb", "whole on GPU 1"]


def test_loose_selectors_get_the_least_that_will_do_and_then_the_next_choice(stage):
    node = stage.add_dra_node(EMPTY)
    stage.policy()
    memory = "device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('30Gi')) >= 0"
    hopper = f"{OWN}.cudaComputeCapability.isGreaterThan(semver('8.0.0'))"
    named = f"{OWN}.architecture == 'Hopper' && {OWN}.brand == 'Nvidia'"

    stage.claim_for("roomy", devices(memory, hopper, named))
    assert profiles(stage.given(node, "roomy")) == ["3g.40gb"]
    stage.claim_for("modest", [of_profile("7g.80gb"), of_profile("2g.20gb")])
    assert profiles(stage.given(node, "modest")) == ["2g.20gb"]


def test_pods_that_share_a_claim_share_one_slice_until_the_last_has_ended(stage):
    node = stage.add_dra_node(EMPTY)
    stage.policy()
    shared = stage.create(claim("shared", of_profile("4g.40gb")))

    for name in "ab":
        stage.submit_with(name, shared)

    assert stage.given(node, "a") == stage.given(node, "b") == ["4g.40gb@0 on GPU 0"]
    stage.submit("large", "7g.80gb")
    stage.delete("a")
    stage.await_event("large", "Full")
    assert node.done(DESTROY) == []
    stage.delete("b")
    stage.await_running("large")
    assert node.done(CREATE) == ["4g.40gb@0", "7g.80gb@0"]


def test_existing_instances_and_whole_gpus_are_adopted_and_the_mode_follows_demand(stage):
    node = stage.add_dra_node(
        SimulatedGpu(H100, instances=["3g.40gb@4"]), SimulatedGpu(H100, mig=False)
    )
    stage.policy(migMode="Auto")
    stage.await_opened(node, "3g.40gb@4 on GPU 0", "whole on GPU 1")
    assert node.machine.changes() == []

    stage.claim_for("both", whole_gpus(count=2))
    assert stage.given(node, "both") == ["whole on GPU 0", "whole on GPU 1"]


def test_a_pod_with_an_init_container_gets_the_two_slices_that_it_needs_on_1_34(stage):
    node = stage.add_dra_node(EMPTY)
    stage.policy()

    stage.run("p", "1g.10gb", initContainers=[stage.container("init", "1g.10gb", args=["true"])])

    assert stage.given(node, "p", "init") != stage.given(node, "p")


def test_one_planner_serves_both_kinds_of_node(stage):
    dra, plugin = stage.add_dra_node(EMPTY), stage.add_node(EMPTY)
    stage.policy()

    stage.claim_for("claiming", of_profile("7g.80gb"))
    stage.await_running("claiming")
    stage.run("plain", "7g.80gb")
    stage.claim_for("second", of_profile("1g.10gb"))

    assert stage.pod("claiming")["spec"]["nodeName"] == dra.name
    assert stage.pod("plain")["spec"]["nodeName"] == plugin.name
    assert "1 full, 1 without an allowed GPU" in stage.await_event("second", "Full")


def test_configuration_that_is_not_implemented_is_refused_by_planner_and_agent(stage):
    node = stage.add_dra_node(SimulatedGpu(H100, mig=False), EMPTY)
    stage.policy()
    mps = sharing_config(strategy="MPS")

    stage.claim_for("to-carve", of_profile("1g.10gb"), config=mps)
    stage.claim_for("existing", whole_gpus(), config=mps)

    assert "default time slicing" in stage.await_event("to-carve", "ClaimNotServed")
    wait_until(lambda: "default time slicing" in stage.kubelets_word("existing"), "the refusal")
    node.await_complaint("status-dra", stage.pod("existing")["metadata"]["uid"])
    assert node.done(CREATE) == []


def test_the_planner_preempts_where_the_scheduler_would_under_a_static_layout(stage):
    node = stage.add_dra_node(EMPTY)
    stage.policy()
    name = f"{stage.namespace}-high"
    body = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 1000}
    stage.client.apply([body | {"metadata": {"name": name}}])
    stage.run("other", "4g.40gb")
    stage.claim_for("low", of_profile("3g.40gb"))
    stage.await_running("low")
    before = stage.given(node, "low")
    stage.excused.add(stage.pod("low")["metadata"]["uid"])

    stage.submit("unlike", "7g.80gb", priorityClassName=name)
    stage.await_event("unlike", "Full")
    stage.run("high", "3g.40gb", priorityClassName=name)

    assert stage.given(node, "high") == before
    assert stage.is_running("other")
    assert "high" in stage.await_event("low", "Evicted")


def test_a_completed_pod_gives_its_slice_back_although_it_is_not_deleted(stage):
    stage.add_dra_node(EMPTY)
    stage.policy()
    stage.submit("job", containers=[stage.container("main", "7g.80gb", args=["true"])])
    wait_until(lambda: stage.pod("job")["status"]["phase"] == "Succeeded", "the job to complete")

    stage.run("next", "1g.10gb")


def test_the_planner_adds_the_class_that_a_profile_lacks(stage):
    path = f"{DRA}/deviceclasses/mig-1g.10gb.me.reslice.dev"
    stage.client.delete(path)
    node = stage.add_dra_node(EMPTY)
    stage.policy()

    stage.run("media", "1g.10gb+me")

    assert profiles(stage.given(node, "media")) == ["1g.10gb+me"]
    assert stage.client.get(path)["spec"]["extendedResourceName"] == "nvidia.com/mig-1g.10gb.me"
