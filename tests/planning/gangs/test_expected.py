"""Slices for work that has no pods yet, and their handover to its pods."""

import pytest

from tests.planning.gangs.gang_world import GangWorld
from tests.support import gangs
from tests.support.builders import START, node, placed, pod, policy, reasons, running
from tests.support.gangs import HOST, RACK, admission, kueue_queues, template, workload

G3, G7, G1 = "3g.40gb", "7g.80gb", "1g.10gb"
SLICE = "nvidia.com/mig-3g.40gb"


def racked(name, *gpus, **options):
    return node(name, *gpus, labels={HOST: name, RACK: name[0]}, **options)


def carved(decided):
    counts = {}
    for change in decided.changes:
        counts[change.node] = counts.get(change.node, 0) + len(change.create)
    return counts


def pods_of_workload(hosts, first=0):
    marks = {"labels": {"kueue.x-k8s.io/podset": "main"}, "notes": {"kueue.x-k8s.io/workload": "g"}}
    return [
        gangs.members("g", 1, G3, first=at, nodeSelector={HOST: host}, age=0, **marks)[0]
        for at, host in enumerate(hosts, first)
    ]


def test_a_workload_that_waits_for_topology_is_carved_for_within_one_domain():
    nodes = racked("a1", ""), racked("b1", ""), racked("b2", "")
    wanted = workload("g", 4, G3, topology={"required": RACK})

    decided = GangWorld(*nodes, *kueue_queues(), wanted).plan()

    assert carved(decided) == {"b1": 2, "b2": 2}
    assert (decided.placements, decided.outcomes, decided.gangs[0].expected) == ((), {}, 4)


def test_without_a_domain_that_holds_it_nothing_is_carved():
    wanted = workload("g", 4, G3, topology={"required": RACK})
    decided = GangWorld(racked("a1", ""), racked("b1", ""), wanted).plan()

    assert decided.changes == ()
    assert decided.explanation.waiting(decided.gangs[0].key).message.startswith(
        f"Kueue Workload g needs 4 pods at once (4 x 3g.40gb) within one {RACK}, and there is "
        "room for 2."
    )


def test_each_part_of_a_pod_set_gets_a_domain_within_the_whole():
    nodes = racked("a1", "3g.40gb@0=team/x"), racked("a2", ""), racked("a3", "")
    parts = {"required": RACK, "podSetSliceRequiredTopology": HOST, "podSetSliceSize": 2}

    assert carved(GangWorld(*nodes, workload("g", 4, G3, topology=parts)).plan()) == {
        "a2": 2,
        "a3": 2,
    }


@pytest.mark.parametrize(
    "unwanted",
    [
        workload("g", 2, G3, message=gangs.NO_QUOTA),
        workload("g", 2, G3, message=f"{gangs.NO_TOPOLOGY}; {gangs.NO_QUOTA}"),
        workload("g", 2, G3, message="LocalQueue local doesn't exist"),
        workload("g", 2, G3, active=False),
        workload("g", 2, G3) | {"status": {}},
        workload("g", 2, G3) | {"status": {"conditions": [{"type": "Finished", "status": "True"}]}},
        workload("g", 2, G3) | {"status": admission({"a1": 2}, at=START - 600)},
        workload("g", 2, None),
    ],
    ids=["quota", "both", "queue", "inactive", "new", "finished", "long admitted", "no GPU"],
)
def test_any_other_workload_changes_nothing(unwanted):
    assert GangWorld(racked("a1", ""), *kueue_queues(), unwanted).plan().changes == ()


def test_it_keeps_to_one_flavor_that_has_quota_and_takes_its_tolerations():
    taint = {"key": "spot", "effect": "NoSchedule"}
    nodes = racked("a1", "", ""), racked("b1", ""), racked("c1", "", "", taints=[taint])
    queues = kueue_queues(
        h100={"nodeLabels": {RACK: "a"}},
        small={"nodeLabels": {RACK: "b"}},
        spot={"nodeLabels": {RACK: "c"}, "tolerations": [{"key": "spot", "operator": "Exists"}]},
    )
    wanted = workload("g", 4, G3, message=f"{gangs.NO_QUOTA}, {gangs.NO_TOPOLOGY}")

    assert carved(GangWorld(*nodes, *queues, wanted).plan()) == {"c1": 4}


def test_the_slices_are_kept_through_admission_and_no_pod_counts_twice():
    wanted = workload("g", 4, G3)
    world = GangWorld(racked("a1", ""), racked("a2", ""), *kueue_queues(), wanted, sizes={"g": 4})
    world.settle()
    world.add(pod("rival", G7, age=9000, priority=10))
    world.run(50)

    wanted["status"] = admission({"a1": 2, "a2": 2}, at=world.now)
    world.run(50)
    world.add(*pods_of_workload(["a2"]))
    (gang,) = world.run(5).gangs
    assert (len(gang.placements), gang.expected) == (4, 3)
    world.add(*pods_of_workload(["a1", "a1", "a2"], first=1))
    decided = world.settle()

    assert (world.bound("g"), len(world.created), world.destroyed) == (4, 4, [])
    assert (decided.gangs, list(reasons(decided))) == ((), ["rival"])


def test_one_pod_inherits_its_slice_too():
    wanted = workload("g", 1, G3)
    world = GangWorld(racked("a1", ""), wanted)
    world.settle()
    wanted["status"] = admission({"a1": 1})

    world.add(pod("rival", G7, age=9000), *pods_of_workload(["a1"]))

    assert list(placed(world.plan())) == ["g-0"]


def test_an_assignment_of_the_older_api_is_read():
    wanted = workload("g", 2, G3) | {"status": admission({"a1": 2})}
    given = {"levels": [HOST], "domains": [{"values": ["a2"], "count": 2}]}
    wanted["status"]["admission"]["podSetAssignments"][0]["topologyAssignment"] = given

    assert carved(GangWorld(racked("a1", ""), racked("a2", ""), wanted).plan()) == {"a2": 2}


def test_work_that_is_never_admitted_lets_others_have_the_gpu():
    world = GangWorld(racked("a1", ""), workload("g", 2, G3))
    world.settle()
    world.add(pod("other", G7))

    world.run(60)

    assert world.where("other") == "a1"


def test_a_volcano_job_is_carved_for_by_its_templates_and_its_pods_take_over():
    job = gangs.volcano_job("j", launcher=(1, template(None)), worker=(8, template(G3, 2)))
    group = gangs.volcano_group("g", 3, {G3: 4}, job="j")
    taint = {"key": "nvidia.com/gpu", "effect": "NoSchedule"}
    world = GangWorld(
        racked("a1", "3g.40gb@0=team/x"), racked("a2", "", "", taints=[taint]), job, group
    )
    world.settle()
    assert (world.idle("a1"), world.idle("a2")) == ([], [G3] * 4)

    group["status"]["phase"] = "Inqueue"
    world.add(pod("rival", G7, age=9000, tolerations=[{"operator": "Exists"}]))
    world.run(10)
    world.add(*gangs.volcano_pods("g", 1, task="launcher"))
    world.add(*gangs.volcano_pods("g", 2, G3, G3, tolerations=[{"operator": "Exists"}]))

    assert sorted(placed(world.plan())) == ["g-worker-0", "g-worker-1"]


@pytest.mark.parametrize(("size", "slices"), [(4, 4), (5, 4), (2, 4), (1, 4), (3, 4)])
def test_without_a_job_the_total_is_dealt_out_and_counted_once(size, slices):
    nodes = [racked(f"a{n}", "") for n in range(4)]

    decided = GangWorld(*nodes, gangs.volcano_group("g", size, {G3: slices})).plan()

    assert sum(carved(decided).values()) == slices


@pytest.mark.parametrize(
    ("objects", "refusal"),
    [
        ([gangs.volcano_queue(state="Closed")], "its Queue default is not open"),
        ([gangs.volcano_queue("other")], "its Queue default does not exist"),
        ([gangs.volcano_queue(capability={SLICE: 1})], f"leaves 1 {SLICE}, and it needs 2"),
        ([gangs.volcano_queue(capability={SLICE: 4}, allocated={SLICE: 3})], "leaves 1"),
        ([gangs.volcano_queue(capability={SLICE: 2, "example.com/other": 0})], None),
    ],
)
def test_only_what_its_queue_would_allow_is_carved_for(objects, refusal):
    world = GangWorld(racked("a1", ""), gangs.volcano_group("g", 2, {G3: 2}), *objects)
    assert bool(world.plan().changes) == (not refusal)

    world.add(*gangs.volcano_pods("g", 2, G3))
    decided = world.plan()

    assert len(decided.placements) == (0 if refusal else 2)
    assert all(it.reason == "NotAdmitted" and refusal in it.message for it in decided.waiting)


def test_a_job_under_both_kueue_and_volcano_counts_once():
    group = gangs.volcano_group("pg", 2, {G3: 2}, job="j")
    wanted = workload("g", 2, G3)
    wanted["metadata"]["ownerReferences"] = group["metadata"]["ownerReferences"]

    assert carved(GangWorld(racked("a1", "", ""), group, wanted).plan()) == {"a1": 2}


def test_its_priority_class_orders_it_but_it_evicts_nobody():
    high = gangs.of_kind("scheduling.k8s.io/v1", "PriorityClass", "high", namespace=None) | {
        "value": 9
    }
    group = gangs.volcano_group("g", 2, {G3: 2}, priorityClassName="high")
    world = GangWorld(racked("a1", ""), policy(eviction="Preempt"), high, group)
    world.add(pod("older", G7, age=90000))
    assert reasons(world.plan()) == {"older": "Full"}

    world.add(racked("a1", "7g.80gb@0=team/low"), running("low", "a1", G7))
    assert world.plan().evictions == ()


def test_whole_gpus_are_switched_for_it():
    world = GangWorld(racked("a1", "", ""), policy(migMode="Auto"), workload("g", 2, "whole"))

    assert [str(it).partition(": ")[2] for it in world.plan().changes] == ["turn MIG off"] * 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"count": 10**9}, "at most 4,096"),
        ({"count": "many"}, "count"),
        ({"template": template(G1, "a lot")}, "not a quantity"),
        ({"template": template(G1, affinity={"podAffinity": "near"})}, "malformed affinity"),
    ],
)
def test_a_malformed_workload_is_refused_as_it_is_read(change, cause):
    raw = workload("g", 2, G3)
    raw["spec"]["podSets"][0] |= change

    with pytest.raises(ValueError, match=cause):
        gangs.api_of(raw).parse(raw)


def test_the_pods_of_a_job_that_is_admitted_by_quota_alone_run_as_far_as_they_fit():
    wanted = workload("g", 4, G3) | {"status": admission({"a1": 4})}
    del wanted["status"]["admission"]["podSetAssignments"][0]["topologyAssignment"]
    world = GangWorld(racked("a1", ""), wanted, *pods_of_workload(["a1"] * 4))

    world.settle()

    assert world.bound("g") == 2


def test_pods_that_are_past_kueues_gate_do_not_wait_for_an_outdated_workload():
    world = GangWorld(racked("a1", ""), workload("g", 2, G3, gangs.NO_QUOTA))
    world.add(*pods_of_workload(["a1"] * 2))

    world.settle()

    assert world.bound("g") == 2


def test_pods_that_never_come_after_admission_are_no_longer_expected():
    world = GangWorld(racked("a1", ""), workload("g", 2, G3) | {"status": admission({"a1": 2})})

    assert (len(world.settle().gangs), world.run(200).gangs) == (1, ())


def test_the_total_counts_where_volcano_has_chosen_other_pods_of_the_job():
    job = gangs.volcano_job("j", worker=(4, template(G1)), master=(1, template(G3)))
    world = GangWorld(racked("a1", ""), job, gangs.volcano_group("g", 2, {G1: 1, G3: 1}, job="j"))

    world.settle()

    assert world.idle("a1") == [G1, G3]


def test_the_cpu_of_a_launcher_is_not_dealt_to_the_pods_with_slices():
    group = gangs.volcano_group("g", 3, {G3: 2})
    group["spec"]["minResources"]["cpu"] = "90"

    assert carved(GangWorld(racked("a1", "", cpu=32), group).plan()) == {"a1": 2}


def test_what_a_running_job_holds_beyond_its_minimum_is_not_counted_against_the_queue():
    queue = gangs.volcano_queue(capability={SLICE: 4}, allocated={SLICE: 4})
    elastic = gangs.volcano_group("elastic", 1, {G3: 1}, phase="Running")

    assert (
        GangWorld(racked("a1", ""), queue, elastic, gangs.volcano_group("g", 2, {G3: 2}))
        .plan()
        .changes
    )


def test_the_largest_groups_are_left_out_past_the_limit(monkeypatch):
    monkeypatch.setattr("reslice.planning.demand.gangs.MAX_ALL_EXPECTED_PODS", 10)
    groups = [gangs.volcano_group(f"g{count}", 1, {G1: count}) for count in (9, 2, 5)]

    assert [it.expected for it in GangWorld(racked("a1", ""), *groups).plan().gangs] == [2, 5]
