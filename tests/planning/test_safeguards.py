"""When a pod goes on that the webhook has gated only as a safeguard."""

import json

import pytest

from reslice.kube.gating import pinned
from reslice.model.layouts import WHOLE, Slice
from reslice.model.names import NAMESPACE, PLACEHOLDER_LABEL
from reslice.webhook.translation import admit
from tests.support.admitting import admitted, catalogue
from tests.support.builders import (
    World,
    asking,
    changes,
    node,
    placed,
    pod,
    policy,
    reasons,
    running,
    sharing,
    told,
)
from tests.support.gating import SHARED, GatedWorld, ask, asking_memory, gated
from tests.support.storage import claim, mounting, stored

SMALL, SLICE = "1g.10gb", "nvidia.com/mig-1g.10gb"
VOLCANO_GATE = "scheduling.volcano.sh/queue-allocation-gate"


def released(world):
    """A scheduler that is asked says that it counts the devices, so that all else decides."""
    if any(it.scheduler for spec in world.plan().specs.values() for it in spec.reservations):
        World.write(world)
    for name in world.nodes:
        world.ask_schedulers(name)
    return [release.pod.name for release in world.plan().releases]


def with_counts(raw, small):
    raw["status"]["allocatable"] |= {SLICE: str(small)}
    return raw


def test_a_pod_that_could_preempt_waits_for_its_slice_and_is_not_pinned():
    world = GatedWorld(node("n1", f"{SMALL}@6=team/low"), node("n2", ""))
    world.add(gated("high", SMALL, priority=1000))
    assert changes(world.write())
    assert released(world) == []
    world.settle()
    assert world.where("high")
    assert "affinity" not in world.pods["high"]["spec"]


def test_a_whole_gpu_waits_for_its_switch():
    world = GatedWorld(policy(migMode="Auto"), node("n1", "whole=team/low", ""))
    world.add(gated("high", "whole", priority=1000))
    assert changes(world.write()) == ["n1 GPU 1: turn MIG off"]
    assert released(world) == []
    world.settle()
    assert world.where("high") == "n1"


@pytest.mark.parametrize(
    ("in_use", "wanted", "carved"),
    [
        ("whole", "whole", "whole"),
        ("7g.80gb@0", "7g.80gb", "7g.80gb"),
        ("7g.80gb@0", "7g.80gb", SMALL),
    ],
)
def test_what_is_being_carved_for_a_lower_pod_goes_to_one_that_would_preempt(
    in_use, wanted, carved
):
    world = GatedWorld(policy(migMode="Auto"), node("n1", f"{in_use}=team/victim", ""))
    world.add(pod("low", carved))
    assert list(placed(world.write())) == ["low"]
    world.add(gated("high", wanted, priority=1000))
    assert (list(placed(world.plan())), released(world)) == (["high"], [])
    world.picky.add("low")  # The real scheduler keeps the room for the higher, nominated pod.
    world.settle()
    assert world.where("high") == world.where("victim") == "n1"


@pytest.mark.parametrize("fields", [{}, {"priority": 1000, "preemptionPolicy": "Never"}])
def test_a_carve_stays_promised_against_a_pod_that_would_preempt_nobody(fields):
    world = GatedWorld(node("n1", "7g.80gb@0=team/victim", ""), pod("low", "7g.80gb"))
    world.write()
    world.add(gated("other", "7g.80gb", **fields))
    assert list(placed(world.plan())) == ["low"]


def without_agent(*others):
    """The slice of the pod `high` has been carved on n1, whose agent then stops."""
    world = GatedWorld(node("n1", ""), node("n2", "7g.80gb@0=team/victim", *others))
    world.nodes["n2"]["spec"]["unschedulable"] = True
    world.add(gated("high", "7g.80gb", priority=1000))
    world.write()
    world.comply()
    world.nodes["n2"]["spec"]["unschedulable"] = False
    world.silent.add("n1")
    world.nodes["n1"]["status"]["allocatable"]["nvidia.com/mig-7g.80gb"] = "0"
    return world


def test_a_pod_with_victims_waits_a_while_for_an_agent_that_has_just_stopped():
    world = without_agent()
    assert not world.plan().releases
    world.now += 25
    assert [release.pod.name for release in world.plan().releases] == ["high"]


def test_it_does_not_wait_for_that_agent_if_another_node_has_room():
    world = without_agent("")
    assert [it.node for it in world.plan().placements] == ["n2"]
    assert not world.plan().releases


def test_of_two_replicas_only_the_one_without_a_place_goes_on_at_once():
    world = GatedWorld(node("n1", "3g.40gb@0=team/low"))
    world.add(*(gated(name, "3g.40gb", priority=1000) for name in "ab"))
    assert (list(placed(world.plan())), released(world)) == (["a"], ["b"])


def with_ended_holder(instance, *others):
    world = GatedWorld(node("n1", f"{instance}=team/ended,{SMALL}@6=team/low"), *others)
    del world.pods["ended"]
    return world


@pytest.mark.parametrize("age", [0, 3600])
def test_a_pod_keeps_its_gate_until_the_agent_reports_the_slice_of_an_ended_pod_free(age):
    world = with_ended_holder("4g.40gb@0", gated("high", "3g.40gb", priority=1000, age=age))
    assert (placed(world.plan()), released(world)) == ({}, [])
    world.hold("n1", 0, "4g.40gb@0", None)
    world.settle()
    assert world.where("high") == world.where("low") == "n1"


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"holders": {"uid-ended": 1}}, []),
        ({}, []),
        ({"holders": {"uid-team/low": 1}}, ["high"]),
        ({"offered": False}, ["high"]),
    ],
    ids=["ended", "force-deleted", "an init container's", "a foreign process's"],
)
def test_a_used_slice_without_a_holders_name_is_judged_by_the_agents_report(entry, expected):
    world = GatedWorld(node("n1", f"4g.40gb@0=used,{SMALL}@6=team/low"))
    world.report("n1")
    notes = world.nodes["n1"]["metadata"]["annotations"]
    notes["reslice.dev/status-devices"] = json.dumps({"devices": {"0:4g.40gb@0": entry}})
    del notes["reslice.dev/status-seal"]
    world.add(gated("high", "3g.40gb", priority=1000, age=0))
    assert [release.pod.name for release in world.plan().releases] == expected


def test_nor_is_a_pod_held_up_that_outranks_nobody():
    assert released(with_ended_holder("4g.40gb@0", gated("low-too", "3g.40gb"))) == ["low-too"]


def test_an_ended_pod_that_would_leave_no_room_holds_nobody_up():
    world = with_ended_holder("4g.40gb@0", gated("high", "7g.80gb", priority=1000, age=0))
    assert released(world) == ["high"]


def test_a_slice_that_outlasts_its_pod_holds_a_gate_for_seconds_only():
    world = with_ended_holder("4g.40gb@0", gated("high", "3g.40gb", priority=1000, age=0))
    world.silent.add("n1")
    assert world.write().review_at == world.now + 5
    world.now += 5
    assert released(world) == ["high"]


def test_a_pod_whose_carve_keeps_failing_goes_on():
    world = GatedWorld(node("n1", f"{SMALL}@6=team/low"), gated("high", SMALL, priority=1000))
    world.failing["n1", 0] = "cannot create it: Unknown Error"
    world.run(45)
    assert not world.is_gated("high")


@pytest.mark.parametrize(("count", "expected"), [(1, []), (2, ["a"]), (3, ["a", "b"])])
def test_no_more_pods_go_than_the_scheduler_counts_room_for(count, expected):
    slices = f"{SMALL}@4,{SMALL}@5,{SMALL}@6=team/low"
    world = GatedWorld(with_counts(node("n1", slices), small=count))
    world.add(gated("a", SMALL, priority=1000), gated("b", SMALL, priority=999))
    assert released(world) == expected


def test_nor_while_it_counts_an_equal_pod_that_is_nominated_for_a_slice_yet_to_come():
    world = GatedWorld(with_counts(node("n1", f"{SMALL}@5,{SMALL}@6=team/low"), small=2))
    world.add(*(gated(name, SMALL, priority=1000) for name in "ab"))
    world.write()
    assert (world.pods["b"]["status"]["nominatedNodeName"], world.is_gated("a")) == ("n1", True)
    world.comply()
    with_counts(world.nodes["n1"], small=3)
    assert released(world) == ["a", "b"]


def test_nor_when_its_reservation_ends_while_that_slice_is_still_to_come():
    world = GatedWorld(with_counts(node("n1", f"{SMALL}@5,{SMALL}@6=team/low"), small=2))
    world.add(*(gated(name, SMALL, priority=1000) for name in "ab"))
    world.write()
    world.ask_schedulers("n1")
    for _ in range(5):
        world.now += 5
        assert not world.write().releases


def test_nor_while_a_placeholder_counts_against_its_slice():
    world = GatedWorld(with_counts(node("n1", f"{SMALL}@5,{SMALL}@6=team/low"), small=2))
    labels = {"labels": {PLACEHOLDER_LABEL: "true"}}
    world.add(pod(f"{NAMESPACE}/guard", SMALL, nodeName="n1", metadata=labels))
    world.add(gated("high", SMALL, priority=1000))
    assert released(world) == []
    del world.pods["guard"]
    assert released(world) == ["high"]


@pytest.mark.parametrize(
    ("where", "scheduler", "waits"),
    [("n1", "default-scheduler", True), ("n2", "other", True), ("n2", "default-scheduler", False)],
)
def test_nor_while_a_lower_pod_could_take_its_slice_first(where, scheduler, waits):
    """It would preempt that pod, for which another slice is being carved."""
    rest = "" if where == "n1" else ",4g.40gb@0=team/x,2g.20gb@4=team/y"
    first = with_counts(node("n1", f"{SMALL}@6{rest}"), small=1)
    world = GatedWorld(first, *[node("n2", "")] * (where == "n2"))
    world.add(pod("low", SMALL, schedulerName=scheduler), gated("high", SMALL, priority=9, age=0))
    assert placed(world.plan())["low"].startswith(where)
    assert released(world) == ([] if waits else ["high"])


def test_it_waits_for_another_schedulers_pod_only_for_a_while():
    full = f"{SMALL}@6,4g.40gb@0=team/x,2g.20gb@4=team/y"
    world = GatedWorld(with_counts(node("n1", full), small=1), pod("stuck", SMALL))
    world.picky.add("stuck")
    world.add(gated("a", SMALL, priority=9, age=0, schedulerName="other"))
    world.run(15)
    assert world.is_gated("a")
    world.run(10)
    assert world.where("a") == "n1"


@pytest.mark.parametrize(("scheduler", "waits"), [("other", True), ("default-scheduler", False)])
def test_a_pod_without_a_place_is_not_sent_after_another_schedulers_new_slice(scheduler, waits):
    world = GatedWorld(node("n1", ""), pod("first", "7g.80gb"))
    world.add(gated("a", "7g.80gb", age=0, schedulerName=scheduler))
    world.write()
    assert world.is_gated("a") == waits
    world.settle()
    assert (world.where("first"), world.is_gated("a")) == ("n1", False)


class Shares(GatedWorld):
    """Each node is given by what pods hold of each of its GPUs, in shares of 1 GiB out of 80."""

    def __init__(self, *nodes, terms=None, **spec):
        unmanaged = policy(nodeSelector={"matchLabels": {"no": "node"}})
        raws = [node(f"n{at}", *["whole"] * len(gpus), **spec) for at, gpus in enumerate(nodes, 1)]
        super().__init__(unmanaged, sharing(**terms or {"shareMiB": 1024}), *raws)
        self.settle()
        for at, gpus in enumerate(nodes, 1):
            for gpu, sizes in enumerate(gpus):
                for number, size in enumerate(sizes):
                    self._hold(f"n{at}-{gpu}-{number}", f"n{at}", gpu, size)

    def _hold(self, name, node_name, gpu, size):
        status = {"phase": "Running", "startTime": "2020-01-01T00:00:00Z"}
        self.add(asking(name, SHARED, size, nodeName=node_name, status=status))
        self.share(f"team/{name}", node_name, Slice(gpu, WHOLE), size)

    def submit(self, name, *counts, **spec):
        cluster = catalogue(*self.policies.values(), *self.sharing.values(), *self.nodes.values())
        self.add(admitted(cluster, *({SHARED: n} for n in counts), name=name, age=0, **spec).pod)
        assert self.is_gated(name)

    def is_pinned(self, name):
        return "affinity" in self.pods[name]["spec"]


def test_a_share_pod_is_pinned_to_the_node_where_one_gpu_has_room():
    world = Shares([[41], [41]], [[], []])
    world.submit("a", 48)
    world.settle()
    assert (world.where("a"), world.is_pinned("a")) == ("n2", True)


def test_a_share_pod_is_not_sent_to_preempt_while_an_ended_pods_shares_still_show_as_used():
    world = Shares([[80], [80]], [[80], [80]])
    del world.pods["n2-0-0"]
    world.submit("high", 40, priority=1000)
    assert world.write().releases == ()
    world.now += 5
    assert released(world) == ["high"]


def test_it_is_not_pinned_if_the_scheduler_has_no_other_choice():
    world = Shares([[41], []])
    world.submit("a", 48)
    world.settle()
    assert (world.devices("a"), world.is_pinned("a")) == ("n1 1:whole", False)


@pytest.mark.parametrize(
    ("placement", "expected"), [("Spread", "n2 1:whole"), ("Pack", "n1 1:whole")]
)
def test_the_policys_placement_goes_by_the_shares_in_use(placement, expected):
    terms = {"shareMiB": 1024, "placement": placement}
    world = Shares([[30], [50]], [[20], [5, 5]], terms=terms)
    world.submit("a", 10)
    world.settle()
    assert world.devices("a") == expected


def test_shares_count_only_where_the_agent_has_put_them():
    world = Shares([[], []])
    world.submit("a", 60)
    world.write_twice()
    assert world.devices("a") == "n1 0:whole"
    world.bind("a", "n1", admitted=True)
    world.share("team/a", "n1", Slice(1, WHOLE), 60)
    world.submit("b", 60)
    assert placed(world.plan()) == {"b": "n1 0:whole"}


def test_a_faulty_gpu_does_not_keep_a_pod_from_preempting():
    world = Shares([[80], []])
    world.fault("n1", 1)
    world.submit("high", 40, priority=1000)
    assert released(world) == ["high"]


def test_a_whole_gpu_is_not_given_as_a_time_slice_that_still_has_its_name():
    world = Shares([[], []], terms={"replicas": 4, "resourceName": "nvidia.com/gpu"})
    world.add(running("old", "n1", "whole"))
    world.share("team/old", "n1", Slice(0, WHOLE))
    world.sharing.clear()
    world.add(policy())
    world.settle()
    cluster = catalogue(policy(), world.nodes["n1"])
    for name in "ab":
        world.add(admitted(cluster, {"nvidia.com/gpu": 1}, name=name).pod)
    assert placed(world.write_twice()) == {"a": "n1 1:whole"}
    assert (world.is_gated("a"), world.is_gated("b")) == (False, True)


def test_each_container_gets_a_gpu_with_room():
    world = Shares([[], []])
    world.submit("a", 48, 48)
    world.settle()
    assert world.devices("a") == "n1 0:whole 1:whole"


def test_where_only_the_total_fits_it_waits_with_a_reason_until_a_gpu_has_room():
    world = Shares([[51], [51]], providerID="cloud://n1")
    world.submit("a", 40)
    message = told(world.run(3600))
    assert world.is_gated("a")
    assert message.startswith(f"Full: No place for 40 x {SHARED}.")
    assert "29696 of 81920 usable MiB free" in message
    world.delete("n1-1-0")
    world.settle()
    assert (world.where("a"), world.devices("a")) == ("n1", "n1 1:whole")


@pytest.mark.parametrize(("count", "goes"), [(41, True), (42, False), (60, False)])
def test_the_scheduler_may_preempt_only_if_any_victim_makes_room(count, goes):
    world = Shares([[39, 39], [39, 39]])
    world.submit("high", count, priority=1000)
    world.run(3600)
    assert (world.is_gated("high"), world.is_pinned("high")) == (not goes, False)


@pytest.mark.parametrize(("count", "goes"), [(10, True), (20, False), (30, False), (31, True)])
def test_it_does_not_preempt_where_other_pods_could_end_first_and_leave_a_total_only(count, goes):
    """It does not outrank the two small pods. They can end while a victim terminates."""
    world = Shares([[60, 20], [70, 10]])
    for name in "n1-0-1", "n1-1-1":
        small = world.pods[name]
        world.add(small | {"spec": small["spec"] | {"priority": 1000}})
    world.submit("high", count, priority=1000)
    world.run(60)
    assert world.is_gated("high") is not goes


def test_one_pod_at_a_time_is_pinned_to_a_node_where_that_holds():
    world = Shares([[20] * 4, [20] * 4], [[80], [80]])
    world.submit("a", 40, priority=1000)
    world.submit("b", 40, priority=1000)
    world.settle()
    assert (world.devices("a"), world.is_pinned("a"), world.is_gated("b")) == ("n2", True, True)


@pytest.mark.parametrize(("spec", "is_shown"), [({"providerID": "cloud://n1"}, True), ({}, False)])
def test_where_nodes_can_be_added_an_autoscaler_sees_one_that_fits_no_total(spec, is_shown):
    world = Shares([[20] * 4, [20] * 4], **spec)
    world.submit("a", 40)
    world.submit("b", 40)
    world.run(29)
    assert world.is_gated("a")
    world.run(60)
    assert (world.is_gated("a"), world.is_gated("b")) == (not is_shown, True)


def test_a_new_node_brings_the_next_such_pod_its_turn_and_not_all_of_them():
    world = Shares([[20] * 4, [20] * 4], providerID="cloud://n1")
    for name in "abcde":
        world.submit(name, 75)
    world.run(60)
    world.add(node("n2", "whole", "whole", providerID="cloud://n2"))
    world.run(60)
    assert [world.where(name) for name in "abc"] == ["n2", "n2", None]
    assert [name for name in "abcde" if world.is_gated(name)] == ["d", "e"]


def test_pods_without_an_assignment_go_one_after_the_other():
    world = Shares([[]] * 5)
    world.submit("a", 160)
    world.submit("b", 160)
    assert released(world) == ["a"]


def test_time_slices_wait_for_as_many_gpus():
    world = Shares([[1] * 4, []], terms={"replicas": 4})
    world.submit("a", 2)
    assert reasons(world.run(3600)) == {"a": "Full"}
    assert world.is_gated("a")


@pytest.mark.parametrize(
    ("before", "after"),
    [({"shareMiB": 1024}, {"shareMiB": 2048}), ({"replicas": 4}, {"replicas": 2})],
)
def test_a_share_from_before_an_edit_is_not_given_to_a_pod_that_expects_more(before, after):
    world = Shares([[1]], terms=before)
    world.add(sharing(**after))
    world.submit("a", 1)
    world.run(600)
    assert world.is_gated("a")
    world.delete("n1-0-0")
    world.settle()
    assert world.where("a") == "n1"


def test_a_waiting_pod_is_not_given_shares_that_have_shrunk_since():
    world = Shares([[51], [51]])
    world.submit("a", 40)
    world.add(sharing(shareMiB=512))
    world.delete("n1-0-0")
    world.delete("n1-1-0")
    assert reasons(world.run(600)) == {"a": "TooLarge"}
    assert world.is_gated("a")


OWNED = {"ownerReferences": [{"kind": "ReplicaSet", "name": "web", "controller": True}]}


def shrunk_under(name):
    world = Shares([[51], [51]])
    world.submit(name, 40)
    world.pods[name]["metadata"] |= OWNED
    world.add(sharing(shareMiB=512))
    return world


def test_one_that_a_controller_replaces_is_evicted_after_a_while():
    world = shrunk_under("a")
    assert told(world.run(29)).endswith("so it will be evicted.")
    assert world.is_gated("a")
    world.run(1)
    assert "a" not in world.pods
    assert world.causes["a"].startswith("Its SharingPolicy has changed")


def test_it_stays_if_the_edit_is_undone_in_time():
    world = shrunk_under("a")
    world.run(20)
    world.add(sharing(shareMiB=1024))
    world.run(600)
    assert world.is_gated("a")


def test_it_is_not_let_through_to_shares_that_have_shrunk_although_any_end_would_make_room():
    world = Shares([[80], [80]])
    world.submit("a", 40)
    world.add(sharing(shareMiB=512))
    world.run(600)
    assert world.is_gated("a")


@pytest.mark.parametrize("edit", [{"placement": "Pack"}, {"shareMiB": 2048}])
def test_an_edit_that_leaves_a_device_for_it_evicts_nothing(edit):
    world = Shares([[51], [51]])
    world.submit("a", 40)
    world.pods["a"]["metadata"] |= OWNED
    world.add(sharing(**{"shareMiB": 1024, **edit}))
    world.run(600)
    assert world.is_gated("a")


def by_memory(world, name):
    cluster = catalogue(*world.policies.values(), *world.sharing.values(), *world.nodes.values())
    world.add(admitted(cluster, {"reslice.dev/gpu-memory": "40Gi"}, name=name, age=0).pod)
    world.pods[name]["metadata"] |= OWNED


@pytest.mark.parametrize(
    "edit", [None, {"resourceName": "example.com/other"}, {"reservedMiB": 50000}]
)
def test_a_request_by_memory_is_evicted_once_no_share_of_its_name_can_hold_it(edit):
    world = Shares([[]], terms={"replicas": 4})
    by_memory(world, "a")
    world.sharing.clear()
    world.add(*[sharing(replicas=4, **edit)] if edit else [])
    world.run(30)
    assert "a" not in world.pods


def test_it_is_evicted_too_if_a_larger_unit_leaves_a_device_too_few_shares():
    world = Shares([[51]], terms={"shareMiB": 1024})
    by_memory(world, "a")
    world.add(sharing(shareMiB=4096))
    world.run(30)
    assert "a" not in world.pods


def test_a_pod_that_needs_a_drained_slice_keeps_its_gate_until_that_is_on_offer_again():
    world = GatedWorld(node("n1", "7g.80gb@0", "7g.80gb@0", notes={"spec-drain-0": "7g.80gb@0"}))
    world.comply()
    request = ask("nvidia.com/mig-7g.80gb", memory_mib=75000)
    world.add(asking_memory("a", request, gpus={"uuids": ["GPU-n1-0"]}))
    world.report("n1")
    for _ in range(3):
        world.write()
        world.report("n1", plan=world.node("n1").spec.plan)
    assert world.is_gated("a")
    world.settle()
    assert not world.is_gated("a")


def test_a_policy_that_is_only_left_out_of_the_plan_evicts_nothing():
    world = Shares([[]], terms={"replicas": 4})
    by_memory(world, "a")
    world.sharing.clear()
    world.fields["has_all_sharing"] = False
    world.run(600)
    assert world.is_gated("a")


@pytest.mark.parametrize("edit", [{}, {"placement": "Pack"}])
def test_a_request_by_memory_whose_nodes_have_gone_waits_for_new_ones(edit):
    world = Shares([[]], terms={"replicas": 4})
    by_memory(world, "a")
    world.add(sharing(replicas=4, **edit))
    del world.nodes["n1"]
    world.run(3600)
    assert world.is_gated("a")


@pytest.mark.parametrize(
    ("room", "owner", "stays"), [(True, OWNED, False), (True, {}, True), (False, OWNED, True)]
)
def test_a_pod_whose_node_has_filled_up_since_its_pin_is_evicted_if_that_helps(room, owner, stays):
    world = Shares([[], []], [[80], [80]])
    world.picky.add("a")
    world.submit("a", 48, overhead={"cpu": "8"})
    world.pods["a"]["metadata"] |= owner
    world.settle()
    assert (world.devices("a"), world.is_pinned("a")) == ("n1 0:whole", True)
    world.add(running("hog", "n1", requests={"cpu": "60"}))
    if room:
        world.delete("n2-0-0")
    world.run(29)
    assert "a" in world.pods
    world.run(600)
    assert ("a" in world.pods) == stays


def crowded_out(*names, **spec):
    """They were pinned to n1, whose CPU is then taken. One GPU of n2 is free by now."""
    world = Shares([[]] * 3, [[80], [80]])
    for name in names:
        world.picky.add(name)
        world.submit(name, 48, overhead={"cpu": "8"}, **spec)
        world.pods[name]["metadata"] |= OWNED
    world.settle()
    world.add(running("hog", "n1", requests={"cpu": "60"}))
    world.delete("n2-0-0")
    return world


def test_only_as_many_are_evicted_as_there_are_places_elsewhere():
    world = crowded_out(*"abc")
    world.run(30)
    assert len(world.pods.keys() & set("abc")) == 2


def test_none_is_evicted_for_a_node_that_its_anti_affinity_may_rule_out():
    term = {"labelSelector": {}, "topologyKey": "rack"}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    world = crowded_out("a", affinity=affinity)
    assert world.devices("a").startswith("n1")
    world.run(600)
    assert "a" in world.pods


def test_a_pod_whose_nodes_agent_stays_in_trouble_is_evicted_for_a_place_elsewhere():
    world = crowded_out("a")
    world.delete("hog")
    world.silent.add("n1")
    world.report("n1", error="cannot use the NVIDIA driver")
    world.run(29)
    assert "a" in world.pods
    world.run(1)
    assert "is unavailable" in world.causes["a"]


@pytest.mark.parametrize("absence", ["cordon", "not ready", "taint", "agent"])
def test_a_node_that_is_away_for_a_while_opens_no_gate_to_its_scattered_shares(absence):
    world = Shares([[51], [51]])
    world.submit("a", 40)
    raw = world.nodes["n1"]
    raw["spec"]["unschedulable"] = absence == "cordon"
    raw["status"]["conditions"][0]["status"] = str(absence != "not ready")
    if absence == "taint":
        raw["spec"]["taints"] = [{"key": "node.kubernetes.io/pid-pressure", "effect": "NoSchedule"}]
    if absence == "agent":
        world.silent.add("n1")
        world.report("n1", error="cannot use the NVIDIA driver")
    world.run(600)
    assert world.is_gated("a")


def test_shares_stay_assigned_while_volcanos_queue_has_yet_to_admit_the_pod():
    world = Shares([[], [41]])
    world.submit("queued", 50)
    world.write_twice()
    world.pods["queued"]["spec"]["schedulingGates"] = [{"name": VOLCANO_GATE}]
    world.submit("b", 40)
    world.now += 600
    assert placed(world.write_twice()) == {"queued": "n1 0:whole"}


def test_a_pinned_pod_that_the_scheduler_refuses_for_its_own_reasons_is_not_evicted():
    world = Shares([[], []], [[], []])
    world.picky.add("a")
    world.submit("a", 48)
    world.pods["a"]["metadata"] |= OWNED
    world.run(3600)
    assert world.is_pinned("a")


def test_a_pod_that_comes_while_a_gpu_is_being_reserved_is_seen_before_the_gate_opens():
    world = Shares([[], [1]])
    world.submit("a", 80)
    world.write()
    (reservation,) = world.node("n1").spec.reservations
    assert (reservation.slices, reservation.assigned) == ((Slice(0, WHOLE),), True)
    world.add(asking("late", SHARED, 1, nodeName="n1"))
    world.write()
    assert world.is_gated("a")


@pytest.mark.parametrize(
    ("first", "fields", "waits"),
    [
        (SMALL, {"priority": 1000}, True),
        (SMALL, {"priority": 1000, "schedulerName": "other"}, True),
        (SMALL, {"priority": 1000, "preemptionPolicy": "Never"}, False),
        (SMALL, {"priority": 2 * 10**9}, False),
        (SMALL, {"schedulerName": "other"}, False),
        ("1g.20gb", {"priority": 1000}, False),
    ],
)
def test_only_a_pod_that_has_victims_waits_for_its_scheduler_to_count(first, fields, waits):
    world = GatedWorld(with_counts(node("n1", f"{SMALL}@0,{first}@6=team/low"), small=2))
    world.stalled |= {"default-scheduler", "other"}
    world.add(running("low", "n1", first), gated("a", SMALL, **fields))
    world.run(15)
    assert world.is_gated("a") == waits
    world.stalled.remove(fields.get("schedulerName", "default-scheduler"))
    world.settle()
    assert world.where("a") == "n1"


def test_a_lower_pod_that_has_yet_to_be_bound_counts_as_a_victim():
    world = GatedWorld(with_counts(node("n1", f"{SMALL}@5,{SMALL}@6"), small=2))
    world.add(gated("low", SMALL), gated("a", SMALL, priority=1000))
    world.stalled.add("default-scheduler")
    world.picky.add("low")
    world.run(15)
    assert world.is_gated("a")


@pytest.mark.parametrize("was_outage", [False, True])
def test_it_gives_up_on_a_silent_scheduler_but_not_just_after_an_outage(was_outage):
    raw = with_counts(node("n1", f"{SMALL}@5,{SMALL}@6=team/low"), small=2)
    world = GatedWorld(raw, scheduler_may_lag=was_outage)
    world.stalled.add("default-scheduler")
    world.add(running("low", "n1", SMALL), gated("a", SMALL, priority=1000))
    world.run(29)
    assert world.is_gated("a")
    world.run(1)
    assert world.is_gated("a") == was_outage


def test_an_earlier_answer_does_not_cover_a_count_that_has_risen_since():
    """The scheduler would count the other pod's nomination against the one slice that it knows."""
    world = GatedWorld(with_counts(node("n1", f"{SMALL}@5,{SMALL}@6=team/low"), small=2))
    world.add(running("low", "n1", SMALL), *(gated(name, SMALL, priority=1000) for name in "ab"))
    world.write()
    world.ask_schedulers("n1")
    world.stalled.add("default-scheduler")
    world.comply()
    with_counts(world.nodes["n1"], small=3)
    assert released(world) == []
    world.stalled.clear()
    world.ask_schedulers("n1")
    assert released(world) == ["a", "b"]


@pytest.mark.parametrize(
    ("gate", "goes"),
    [(VOLCANO_GATE, True), ("kueue.x-k8s.io/admission", False)],
)
def test_ours_opens_before_the_gate_that_volcano_lifts_only_when_it_is_the_last(gate, goes):
    world = GatedWorld(node("n1", f"{SMALL}@6"))
    world.add(gated("a", SMALL, others=[gate], schedulerName="volcano"))
    assert released(world) == ["a"] * goes


def test_a_pod_waits_for_its_claim_since_it_would_then_preempt_without_its_slice():
    unbound = stored(claim("data", None, of_class="now"))
    world = GatedWorld(node("n1", f"{SMALL}@6=team/low"), **unbound)
    world.add(gated("high", SMALL, priority=1000, **mounting("data")))
    assert "claim data, which is not bound" in told(world.run(60))
    assert world.is_gated("high")
    world.fields |= stored(claim("data"))
    world.settle()
    assert world.where("high") == "n1"


def test_a_pod_goes_on_if_its_slice_is_never_counted():
    world = GatedWorld(with_counts(node("n1", f"{SMALL}@5,{SMALL}@6=team/low"), small=1))
    world.add(gated("high", SMALL, priority=1000))
    world.run(15)
    assert world.is_gated("high")
    world.run(10)
    assert not world.is_gated("high")


def needing_cpu(world, name, cpus):
    world.pods[name]["spec"]["overhead"] = {"cpu": str(cpus)}


def test_the_scheduler_may_preempt_a_victim_that_has_both_the_shares_and_the_cpu():
    world = Shares([[20] * 4, [20] * 4], [[80], [80]])
    needing_cpu(world, "n2-0-0", 60)
    world.submit("high", 40, priority=1000, overhead={"cpu": "8"})
    world.settle()
    assert (world.is_gated("high"), world.devices("high")) == (False, "n2")


def test_an_autoscaler_sees_a_pod_that_has_shares_but_no_cpu():
    world = Shares([[20], [20]], providerID="cloud://n1")
    needing_cpu(world, "n1-0-0", 60)
    world.submit("a", 40, overhead={"cpu": "8"})
    world.picky.add("a")
    world.run(60)
    assert not world.is_gated("a")


def test_an_autoscaler_sees_no_pod_for_which_the_scheduler_would_preempt_on_several_gpus():
    world = Shares([[20] * 4, [20] * 4], providerID="cloud://n1")
    world.submit("high", 40, priority=1000)
    world.run(3600)
    assert world.is_gated("high")


def test_a_pod_that_the_scheduler_has_given_up_on_keeps_no_higher_one_from_preempting():
    world = Shares([[20] * 4, [20] * 4], [[80], [80]])
    world.submit("stuck", 40, priority=10)
    world.run(60)
    assert world.devices("stuck") == "n2"
    world.submit("high", 40, priority=1000)
    world.run(60)
    assert not world.is_gated("high")


def test_a_pod_that_names_its_node_itself_is_not_evicted_and_its_copy_names_it_too():
    world = Shares([[], []])
    world.picky.add("a")
    world.submit("a", 48, **pinned({}, "n1"))
    world.settle()
    world.nodes["n1"]["status"]["conditions"][0]["status"] = "Unknown"
    world.run(60)
    assert world.devices("a") == "n1 0:whole"
    copy = admit(world.pods["a"], catalogue(), may_gate=False).pod
    assert copy["spec"]["affinity"] == pinned({}, "n1")["affinity"]
