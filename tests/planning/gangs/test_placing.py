"""A gang's minimum is placed as one."""

import json

import pytest

from reslice.kube.gating import pinned
from reslice.model.assignments import Assignment
from reslice.model.names import ASSIGNMENT_ANNOTATION
from tests.planning.gangs.gang_world import GangWorld
from tests.support.builders import changes, node, placed, pod, policy, reasons, running
from tests.support.gangs import (
    HOST,
    RACK,
    coscheduled,
    members,
    of_kind,
    volcano_group,
    volcano_pods,
)
from tests.support.gating import ask, asking_memory, gated

G3, G7, G1 = "3g.40gb", "7g.80gb", "1g.10gb"
BUSY = "7g.80gb@0=team/busy"


def yunikorn(count, size, placeholder="true", name="g", **options):
    groups = json.dumps([{"name": "workers", "minMember": size}])
    notes = {"task-group-name": "workers", "task-groups": groups, "placeholder": placeholder}
    notes = {f"yunikorn.apache.org/{key}": value for key, value in notes.items()}
    return members(name, count, G3, labels={"applicationId": "app"}, notes=notes, **options)


def kueue_group(count, size, **options):
    labels = {"kueue.x-k8s.io/pod-group-name": "g"}
    notes = {"kueue.x-k8s.io/pod-group-total-count": str(size)}
    return members("g", count, G3, labels=labels, notes=notes, **options)


SYSTEMS = {
    "Volcano": lambda n: [volcano_group("g", n, phase="Inqueue"), *volcano_pods("g", n, G3)],
    "coscheduling": lambda n: coscheduled("g", n, G3),
    "KAI": lambda n: [
        of_kind("scheduling.run.ai/v2alpha2", "PodGroup", "g", {"minMember": n}),
        *members("g", n, G3, notes={"pod-group-name": "g"}),
    ],
    "YuniKorn": lambda n: yunikorn(n, n),
    "Kueue": lambda n: kueue_group(n, n),
    "Kubernetes 1.35": lambda n: [
        of_kind(
            "scheduling.k8s.io/v1alpha1",
            "Workload",
            "w",
            {"podGroups": [{"name": "g", "policy": {"gang": {"minCount": n}}}]},
        ),
        *members("g", n, G3, workloadRef={"name": "w", "podGroup": "g"}),
    ],
    "Kubernetes 1.36": lambda n: [
        of_kind(
            "scheduling.k8s.io/v1alpha2",
            "PodGroup",
            "g",
            {"schedulingPolicy": {"gang": {"minCount": n}}},
        ),
        *members("g", n, G3, schedulingGroup={"podGroupName": "g"}),
    ],
}


@pytest.mark.parametrize("system", SYSTEMS)
def test_each_systems_gang_is_placed_whole_or_not_at_all(system):
    fitting, too_many = (GangWorld(node("n1", "", ""), *SYSTEMS[system](n)).plan() for n in (4, 5))

    assert len(fitting.placements) == 4
    assert (too_many.placements, too_many.changes) == ((), ())
    assert [it.reason for it in too_many.waiting] == ["NoRoomForGang"] * 5


@pytest.mark.parametrize("is_known", [True, False], ids=["known", "unknown"])
def test_a_gang_whose_room_comes_in_two_steps_runs(is_known):
    gang = coscheduled("g", 4, G3) if is_known else members("g", 4, G3)
    world = GangWorld(node("n1", "", BUSY), *gang, sizes={"g": 4})
    world.run(60)
    assert world.bound("g") == 0

    world.delete("busy")
    world.run(0 if is_known else 60)

    assert world.bound("g") == 4
    assert len(world.created) == 4


def test_pods_that_the_scheduler_declines_get_one_slice_each_and_no_more():
    world = GangWorld(node("n1", "", "", "", ""), *members("g", 3, G3))
    world.picky.update(world.of("g"))

    world.run(24 * 3600)

    assert (len(world.created), world.destroyed) == (3, [])


def test_a_gang_that_cannot_fit_blocks_nobody_and_is_told_the_numbers():
    world = GangWorld(node("n1", "", BUSY), *coscheduled("g", 5, G3, age=9000), pod("one", G7))

    decided = world.plan()

    assert (placed(decided), decided.holds) == ({"one": "n1 0:7g.80gb@0"}, ())
    world.delete("one")
    assert {it.message for it in world.plan().waiting} == {
        "Coscheduling PodGroup g needs 5 pods at once (5 x 3g.40gb), and there is room for 2. "
        "Even with no other pod there would be room for 4. Nothing is carved until all fit."
    }


def test_a_cause_that_strikes_each_pod_is_named():
    decided = GangWorld(node("n1", ""), *coscheduled("g", 2, "3g.20gb")).plan()

    assert set(reasons(decided).values()) == {"UnknownProfile"}
    assert "needs 2 pods at once" in decided.waiting[0].message


def test_two_gangs_never_split_the_gpus():
    first, second = coscheduled("a", 3, G3, age=70), coscheduled("b", 10, G1)
    for raw in first[2:]:  # So that the pods of the second come between those of the first.
        raw["metadata"]["creationTimestamp"] = pod("x", age=5)["metadata"]["creationTimestamp"]
    world = GangWorld(node("n1", "", ""), *first, *second, sizes={"a": 3, "b": 10})

    world.settle()
    assert (world.bound("a"), world.bound("b"), len(world.created)) == (3, 0, 3)
    for name in world.of("a"):
        world.delete(name)
    world.settle()
    assert world.bound("b") == 10


def test_pods_beyond_the_minimum_are_ordinary_once_that_has_its_places():
    gang = coscheduled("g", 6, G3, size=3)
    short, roomy = (GangWorld(node("n1", *gpus), *gang).plan() for gpus in ([""], ["", ""]))

    assert (short.changes, set(reasons(short).values())) == ((), {"NoRoomForGang"})
    assert sorted(placed(roomy)) == ["g-0", "g-1", "g-2", "g-3"]
    assert reasons(roomy) == {"g-4": "Full", "g-5": "Full"}


def test_bound_pods_and_those_without_devices_count_toward_the_minimum():
    group, *pods = coscheduled("g", 3, G3, size=5)
    marks = {"labels": pods[0]["metadata"]["labels"]}
    bound, launcher = running("g-old", "cpu", metadata=marks), pod("g-launcher", metadata=marks)

    decided = GangWorld(node("n1", "", ""), group, *pods, bound, launcher).plan()

    assert sorted(placed(decided)) == ["g-0", "g-1", "g-2"]


def test_each_task_gets_its_own_minimum():
    group = volcano_group("g", 3, phase="Inqueue", minTaskMember={"server": 1, "worker": 2})
    pods = [*volcano_pods("g", 9, G1, age=100), *volcano_pods("g", 1, G7, task="server")]

    assert not GangWorld(node("n1", ""), group, *pods).plan().changes
    assert "g-server-0" in placed(GangWorld(node("n1", "", ""), group, *pods).plan())


def test_nothing_is_carved_until_all_of_the_minimum_exists():
    group, *pods = coscheduled("g", 4, G3)
    world = GangWorld(node("n1", "", ""), group, *pods[:3])

    decided = world.run(3600)

    assert (world.created, set(reasons(decided).values())) == ([], {"GangIncomplete"})
    assert decided.waiting[0].message.startswith("Only 3 of the 4 pods")
    world.add(pods[3])
    assert len(world.plan().placements) == 4


def test_the_last_pods_of_a_kueue_group_do_not_wait_for_those_that_have_finished():
    world = GangWorld(node("n1", ""), *kueue_group(2, 4, age=0))

    assert not world.settle().placements
    world.run(60)
    assert world.bound("g") == 2


def test_a_member_is_not_counted_beside_its_placeholder():
    world = GangWorld(node("n1", "", "", ""), *yunikorn(2, 2, name="holder"), *yunikorn(3, 2, ""))

    assert sorted(placed(world.plan())) == ["g-2", "holder-0", "holder-1"]


def affinity(kind, key):
    term = {"labelSelector": {"matchLabels": {"app": "g"}}, "topologyKey": key}
    return {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def racked(name, rack, *gpus, **options):
    return node(name, *gpus, labels={HOST: name, RACK: rack}, **options)


def test_pods_that_want_to_be_together_go_to_the_domain_that_holds_them_all():
    nodes = racked("a1", "a", "3g.40gb@0,3g.40gb@4"), racked("b1", "b", ""), racked("b2", "b", "")
    gang = coscheduled("g", 3, G3, labels={"app": "g"}, affinity=affinity("podAffinity", RACK))

    decided = GangWorld(*nodes, *gang).plan()

    assert sorted(it.node for it in decided.placements) == ["b1", "b1", "b2"]


@pytest.mark.parametrize(
    "apart",
    [
        {"affinity": affinity("podAntiAffinity", HOST)},
        {
            "containers": [
                {
                    "ports": [{"hostPort": 80}],
                    "resources": {"limits": {"nvidia.com/mig-1g.10gb": 1}},
                }
            ]
        },
        {"requests": {"cpu": "40"}},
    ],
    ids=["anti-affinity", "port", "CPU"],
)
def test_a_gang_that_fails_on_its_last_pod_leaves_no_trace_for_the_next(apart):
    nodes = racked("n1", "a", ""), racked("n2", "a", "")
    large = coscheduled("large", 3, G1, labels={"app": "g"}, age=900, **apart)
    small = coscheduled("small", 2, G1, labels={"app": "g"}, **apart)

    decided = GangWorld(*nodes, *large, *small).plan()

    assert {it.pod.name: it.node for it in decided.placements} == {"small-0": "n1", "small-1": "n2"}
    assert len(changes(decided)) == 2


def test_a_gang_may_span_nodes_that_another_plugin_serves():
    other = node("other", labels={"nvidia.com/gpu.present": "false"})
    other["status"]["allocatable"]["nvidia.com/mig-3g.40gb"] = "2"
    world = GangWorld(node("n1", ""), other, *coscheduled("g", 4, G3))

    first = world.write()
    world.comply()

    assert (len(first.placements), first.waiting) == (2, ())
    assert placed(world.write()) == placed(first)


def test_the_scheduler_may_preempt_for_cpu_once_all_slices_are_there():
    hog = running("hog", "n1", requests={"cpu": "64"}, priority=0)
    gang = coscheduled("g", 2, G3, requests={"cpu": "8"}, priority=10)

    assert len(GangWorld(node("n1", ""), hog, *gang).plan().placements) == 2


def test_a_dry_run_shows_the_whole_gang_or_nothing():
    fitting, too_many = (
        GangWorld(node("n1", ""), policy(dryRun=True), *coscheduled("g", n, G3)).plan()
        for n in (2, 3)
    )

    assert (len(fitting.dry_run_changes), set(reasons(fitting).values())) == (1, {"DryRun"})
    assert too_many.dry_run_changes == ()


def test_reservations_end_together_and_the_gang_is_tried_again_as_one():
    world = GangWorld(node("n1", ""), node("n2", ""), *coscheduled("g", 4, G3), sizes={"g": 4})
    world.picky.add("g-3")
    seen = set()
    for _ in range(200):
        decided = world.run(5)
        seen.add((len(decided.placements), *set(reasons(decided).values())))

    assert seen == {(4,), (0, "SliceNotTaken")}
    assert len(world.created) == 4


def test_a_slow_carve_on_one_node_keeps_the_places_on_the_other():
    world = GangWorld(node("n1", ""), node("n2", ""), *coscheduled("g", 4, G3), sizes={"g": 4})
    world.silent.add("n2")

    assert all(len(world.run(5).placements) == 4 for _ in range(5))
    assert not world.fields["retries"].entries


def test_a_gang_that_loses_a_place_takes_another_or_gives_up_all():
    world = GangWorld(node("n1", ""), node("n2", ""), node("n3", ""), *coscheduled("g", 4, G3))
    world.write()

    world.nodes["n2"]["spec"]["unschedulable"] = True
    assert sorted(it.node for it in world.write().placements) == ["n1", "n1", "n3", "n3"]
    world.nodes["n3"]["spec"]["unschedulable"] = True
    assert world.write().placements == ()
    assert world.node("n1").spec.reservations == ()


def test_the_gates_open_only_once_every_slice_is_there():
    gang = coscheduled("g", 4, G3, make=gated)
    world = GangWorld(node("n1", ""), node("n2", ""), *gang, sizes={"g": 4})
    world.silent.add("n2")
    world.settle()
    assert all(map(world.is_gated, world.of("g")))

    world.silent.clear()
    world.comply()

    assert len(world.write().releases) == 4


def test_an_autoscaler_is_shown_the_whole_gang():
    world = GangWorld(node("n1", ""), policy(ordered=True), *coscheduled("g", 4, G3, make=gated))

    assert len(world.write().releases) == 4


def test_a_gang_that_is_still_being_made_stays_gated_for_a_while():
    group, *pods = coscheduled("g", 4, G3, make=gated, age=0)
    world = GangWorld(node("n1", "", ""), group, *pods[:2])

    world.run(59)
    assert all(map(world.is_gated, world.of("g")))
    world.run(1)
    assert not any(map(world.is_gated, world.of("g")))


def joined(*pods):
    """The PodGroup g, with these pods as its members."""
    for raw in pods:
        raw["metadata"]["labels"] = {"scheduling.x-k8s.io/pod-group": "g"}
    return [coscheduled("g", len(pods))[0], *pods]


def test_an_idle_slice_in_the_wrong_slot_does_not_keep_unlike_pods_waiting():
    gang = joined(pod("g-0", G3), pod("g-1", "2g.20gb"), pod("g-2", "2g.20gb"))

    assert len(GangWorld(node("n1", "3g.40gb@0"), *gang).plan().placements) == 3


def test_a_pod_does_not_take_the_only_node_of_another():
    gang = joined(pod("g-0", G7), pod("g-1", G3, nodeSelector={HOST: "n1"}))

    decided = GangWorld(racked("n1", "a", ""), racked("n2", "a", ""), *gang).plan()

    assert {it.pod.name: it.node for it in decided.placements} == {"g-0": "n2", "g-1": "n1"}


def by_memory(name, **options):
    return asking_memory(name, ask("nvidia.com/mig-3g.40gb", memory_mib=30000), **options)


def test_a_pod_that_needs_its_own_gpu_does_not_wait_for_the_bind_of_its_gang():
    gang = joined(gated("g-0", G3), by_memory("g-1", gpus={"uuids": ["GPU-n1-1"]}))
    world = GangWorld(node("n1", "", ""), *gang, sizes={"g": 2})

    world.run(5)

    assert world.bound("g") == 2


def test_a_gang_that_asks_by_memory_is_shown_to_an_autoscaler_too():
    gang = joined(by_memory("g-0"), by_memory("g-1"))

    assert len(GangWorld(node("n1", BUSY), policy(ordered=True), *gang).write().releases) == 2


def test_nothing_is_carved_for_the_rest_of_a_gang_with_a_stranded_pod():
    stranded, pin = pod("g-0", G3), Assignment(node="gone", devices=())
    stranded["metadata"]["annotations"] = {ASSIGNMENT_ANNOTATION: pin.model_dump_json()}
    stranded["spec"] |= pinned(stranded["spec"], "gone")

    decided = GangWorld(node("n1", "", ""), *joined(stranded, pod("g-1", G7))).plan()

    assert (decided.changes, reasons(decided)["g-1"]) == ((), "GangIncomplete")
