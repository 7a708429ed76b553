"""Which pods are evicted, and which never are."""

import pytest

from tests.support.builders import (
    START,
    asking,
    node,
    pod,
    policy,
    reasons,
    running,
    sharing,
    table,
    told,
)
from tests.support.evicting import EvictingWorld, budget, movable, owned, urgent, victims
from tests.support.gating import ask, asking_memory, gated

SMALL, HALF, FULL = "1g.10gb", "3g.40gb", "7g.80gb"
PREEMPT, DEFRAGMENT = policy(eviction="Preempt"), policy(eviction="Defragment")
GPU = "nvidia.com/gpu"


def chosen(*objects, **fields):
    return victims(EvictingWorld(*objects, **fields).plan())


def two_gpus():
    return node("n1", f"{SMALL}@6=team/a", f"{SMALL}@6=team/b")


def test_the_lowest_priority_outranks_the_fewest_pods():
    gpus = node("n1", f"{HALF}@4=team/high", f"{SMALL}@0=team/a,{SMALL}@1=team/b")
    high = running("team/high", "n1", HALF, priority=1)

    assert chosen(PREEMPT, gpus, high, urgent("p", FULL)) == {"p": ["a", "b"]}
    assert chosen(PREEMPT, gpus, urgent("p", FULL)) == {"p": ["high"]}


def test_a_pod_with_several_slices_counts_once():
    gpus = node(
        "n1",
        f"{SMALL}@0=team/a,{SMALL}@1=team/b",
        ",".join(f"{SMALL}@{n}=team/c" for n in range(3)),
    )

    assert chosen(PREEMPT, gpus, urgent("p", FULL)) == {"p": ["c"]}


@pytest.mark.parametrize(
    "waiting",
    [
        pod("p", FULL),
        urgent("p", FULL, preemptionPolicy="Never"),
        urgent("p", FULL, schedulerName="volcano"),
        urgent("p", FULL, nodeSelector={"pool": "other"}),
        urgent("p", FULL, FULL, FULL),
        urgent("p", FULL, age=0, status={}),
    ],
    ids=["equal", "never", "other scheduler", "filtered", "too large", "not yet refused"],
)
def test_nothing_is_preempted_for(waiting):
    assert chosen(PREEMPT, two_gpus(), waiting) == {}


def test_a_pod_of_gkes_scheduler_preempts_like_one_of_the_default_scheduler():
    renamed = urgent("p", FULL, schedulerName="gke.io/optimize-utilization-scheduler")
    assert (
        chosen(PREEMPT, two_gpus(), renamed) == chosen(PREEMPT, two_gpus(), urgent("p", FULL)) != {}
    )


@pytest.mark.parametrize(
    "holder",
    [
        running("team/a", "n1", SMALL, metadata=owned("DaemonSet")),
        running("team/a", "n1", SMALL, metadata=owned("Node")),
        running(
            "team/a", "n1", SMALL, metadata={"annotations": {"kubernetes.io/config.mirror": "x"}}
        ),
        running("team/a", "n2", SMALL),
        pod("team/a", SMALL, nodeName="n1"),
        running("team/a", "n1", requests={GPU: 1}),
    ],
    ids=["DaemonSet", "static", "mirror", "on another node", "not admitted", "another resource"],
)
def test_a_pod_is_left_alone_if_it_is(holder):
    one = node("n1", f"{SMALL}@6=team/a")

    assert chosen(PREEMPT, one, urgent("p", FULL)) == {"p": ["a"]}
    assert chosen(PREEMPT, one, holder, urgent("p", FULL)) == {}


def test_a_slice_without_a_known_holder_is_never_counted_on():
    nameless = node("n1", f"{SMALL}@0=used,{SMALL}@6=team/a")
    namesake = node("n1", f"{SMALL}@0=team/a", f"{SMALL}@0=team/a"), running("team/a", "n1", SMALL)

    assert chosen(PREEMPT, nameless, urgent("p", FULL)) == {}
    assert chosen(PREEMPT, *namesake, urgent("p", FULL)) == {}


def test_only_gpus_that_the_policy_covers_are_cleared():
    covering = policy(eviction="Preempt", gpus=[1])
    wholes = node("n1", "whole=team/a", "whole=team/b")

    assert chosen(covering, two_gpus(), urgent("p", FULL)) == {"p": ["b"]}
    assert chosen(covering, wholes, urgent("p", requests={GPU: 1})) == {"p": ["b"]}


def test_a_table_can_demand_a_pod_that_is_not_in_the_slots():
    gpus = node("n1", f"{SMALL}@0=team/a,{SMALL}@1=team/b")
    allowed = table("H100 80GB HBM3", f"{{{SMALL}: 7}}", f"{{{HALF}: 1, {SMALL}: 1}}")
    a = running("team/a", "n1", SMALL, priority=1)

    assert chosen(PREEMPT, gpus, a, urgent("p", HALF), table=allowed) == {"p": ["b"]}


@pytest.mark.parametrize(("mode", "expected"), [("Auto", {"p": ["a"]}), ("Keep", {})])
def test_a_gpu_changes_its_mode_for_the_pod_only_under_auto(mode, expected):
    evicting = policy(eviction="Preempt", migMode=mode)
    for gpus, waiting in (
        (node("n1", f"{SMALL}@6=team/a"), urgent("p", requests={GPU: 1})),
        (node("n1", "whole=team/a"), urgent("p", HALF)),
    ):
        world = EvictingWorld(evicting, gpus, waiting)
        assert victims(world.plan()) == expected
        world.run(30)
        assert bool(world.where("p")) == bool(expected)


def test_no_whole_gpu_is_freed_that_would_have_mig_turned_on():
    enabling = policy(eviction="Preempt", migMode="Enable")

    assert chosen(enabling, node("n1", "whole=team/a"), urgent("p", requests={GPU: 1})) == {}


def test_shares_neither_evict_nor_are_evicted():
    shared = sharing(replicas=1, devices={"profiles": [SMALL]}, resourceName="a.io/part")
    world = EvictingWorld(PREEMPT, shared, node("n1", ""), asking("low", "a.io/part"))
    world.run(5)
    assert world.where("low")
    world.add(urgent("p", FULL))
    assert victims(world.plan()) == {}

    full = node("n1", f"{FULL}@0=team/a")
    assert chosen(PREEMPT, shared, full, asking("p", "a.io/part", priority=9)) == {}


def test_the_cpu_that_victims_free_is_counted():
    def cluster(cpu):
        pods = (
            running(f"team/{n}", "n1", SMALL, requests={"cpu": c})
            for n, c in zip("ab", ("4", "60"), strict=True)
        )
        return PREEMPT, two_gpus(), *pods, urgent("p", FULL, requests={"cpu": cpu})

    assert chosen(*cluster("4")) == {"p": ["a"]}
    assert chosen(*cluster("5")) == {"p": ["b"]}
    assert chosen(*cluster("61")) == {}


def test_a_pod_that_the_waiting_one_must_be_near_is_spared():
    term = {"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": "db"}}}
    affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    gpus = node("n1", f"{SMALL}@6=team/a", f"{SMALL}@6=team/b", labels={"zone": "z"})
    database = running("team/a", "n1", SMALL, metadata={"labels": {"app": "db"}})

    assert chosen(PREEMPT, gpus, database, urgent("p", FULL, affinity=affinity)) == {"p": ["b"]}


def test_a_request_by_memory_clears_only_a_gpu_that_it_allows():
    slices = ask(f"nvidia.com/mig-{FULL}", memory_mib=70000)
    waiting = asking_memory("p", slices, gpus={"uuids": ("GPU-n1-1",)}, priority=9)
    world = EvictingWorld(PREEMPT, two_gpus(), waiting)

    world.run(30)

    assert (world.gone, world.devices("p")) == (["b"], f"n1 1:{FULL}@0")


def test_a_gated_pod_keeps_its_gate_until_its_slice_is_there():
    ordered = policy(eviction="Preempt", ordered=True)
    world = EvictingWorld(ordered, two_gpus(), gated("p", FULL, priority=9, age=600), grace=100)

    world.run(60)
    assert (world.gone, world.is_gated("p")) == (["a"], True)
    world.run(60)
    assert world.where("p") == "n1"


@pytest.mark.parametrize(
    ("ordered", "minutes", "first"),
    [(False, 110, "large"), (False, 130, "small"), (True, 170, "large"), (True, 190, "small")],
)
def test_the_only_victim_goes_for_the_pod_that_would_be_served_first(ordered, minutes, first):
    waiting = gated if ordered else pod
    objects = (
        policy(eviction="Preempt", ordered=ordered),
        node("n1", f"{FULL}@0=team/a"),
        waiting("small", SMALL, priority=9, age=60 * minutes),
        waiting("large", FULL, priority=9, age=0),
    )

    assert chosen(*objects) == {first: ["a"]}


def test_a_young_pod_does_not_share_the_turn_of_an_old_one_like_it():
    gpus = node("n1", f"{FULL}@0=team/a", f"{FULL}@0=team/b")
    replicas = urgent("old", FULL, age=90), urgent("young", FULL, age=10)

    assert chosen(PREEMPT, gpus, *replicas, urgent("other/p", FULL, age=50)).keys() == {"old", "p"}


def test_a_whole_set_is_counted_against_each_budget():
    gpus = node("n1", f"{SMALL}@0=team/a,{SMALL}@1=team/b", f"{HALF}@4=other/c")
    objects = PREEMPT, gpus, running("other/c", "n1", HALF, priority=1), urgent("p", FULL)

    assert chosen(*objects, budget(2)) == {"p": ["a", "b"]}
    assert chosen(*objects, budget(1)) == {"p": ["c"]}
    assert chosen(*objects, budget(1), budget(0, "theirs", "other")) == {}
    assert chosen(*objects, budget(2), budget(2, "second")) == {"p": ["c"]}
    assert chosen(*objects, budget(0, app="other")) == {"p": ["a", "b"]}


def test_a_budget_that_its_controller_has_not_seen_allows_nothing():
    edited = budget(5)
    edited["metadata"]["generation"], edited["status"]["observedGeneration"] = 2, 1

    assert chosen(PREEMPT, two_gpus(), urgent("p", FULL), edited) == {}


def test_two_sets_share_one_budget():
    objects = PREEMPT, two_gpus(), urgent("p", FULL, age=90), urgent("q", FULL)

    assert chosen(*objects, budget(2)) == {"p": ["a"], "q": ["b"]}
    assert chosen(*objects, budget(1)) == {"p": ["a"]}


def test_without_the_budgets_nothing_is_evicted_and_the_pod_is_told():
    decided = EvictingWorld(PREEMPT, two_gpus(), urgent("p", FULL), budgets=None).plan()

    assert not decided.evictions
    assert told(decided).endswith("the planner cannot read PodDisruptionBudgets.")


@pytest.mark.parametrize(("seconds", "expected"), [(30, []), (3600, ["a"]), (-600, ["a"])])
def test_a_terminating_pod_is_waited_for_unless_it_is_slow_or_stuck(seconds, expected):
    world = EvictingWorld(PREEMPT, two_gpus(), urgent("p", FULL))
    world.terminate("b", seconds)

    assert victims(world.plan()) == {"p": expected}


def test_lower_priorities_do_not_fill_the_space_first():
    decided = EvictingWorld(
        PREEMPT, node("n1", f"{SMALL}@6=team/a"), urgent("p", FULL), pod("low", SMALL)
    ).plan()

    assert reasons(decided) == {"p": "Evicting", "low": "HeldForAnotherPod"}


def test_missing_defragmentation():
    """One of two pods is in a Deployment, and the other is protected."""
    objects = two_gpus(), movable("team/b", "n1", SMALL), pod("p", FULL)
    for default in (policy(), PREEMPT):
        world = EvictingWorld(default, *objects)
        decided = world.run(600)
        assert (world.gone, reasons(decided)) == ([], {"p": "Fragmented"})
        advice = decided.explanation.advice(decided.waiting[0].pod.uid)
        assert [victim.pod.name for victim in advice.victims] == ["b"]

    world = EvictingWorld(DEFRAGMENT, *objects, budget(1))
    world.run(30)

    assert world.evicted == [(START + 2, "b", "p")]
    assert world.note("n1", "status-holders-1") == f"{FULL}@0=team/p"
    assert world.where("b+") == "n1"


@pytest.mark.parametrize(
    "options",
    [
        {"metadata": owned(movable=False)},
        {"metadata": owned(kind=None)},
        {"metadata": owned("Job")},
        {"metadata": owned("Workflow"), "restartPolicy": "Never"},
        {"priority": 1},
        {"nodeSelector": {"pool": "one"}},
    ],
    ids=["unmarked", "bare", "Job", "runs to completion", "higher priority", "tied to its node"],
)
def test_a_pod_is_not_moved_if_it_is(options):
    nodes = node("n1", f"{SMALL}@6=team/a", labels={"pool": "one"}), node("n2", f"{SMALL}@6=team/b")
    objects = DEFRAGMENT, *nodes, pod("p", FULL)

    assert chosen(*objects, movable("team/a", "n1", SMALL)) == {"p": ["a"]}
    assert chosen(*objects, movable("team/a", "n1", SMALL, **options)) == {}


def test_a_pod_that_may_not_preempt_still_has_pods_moved():
    waiting = urgent("p", FULL, preemptionPolicy="Never")

    assert chosen(DEFRAGMENT, two_gpus(), movable("team/b", "n1", SMALL), waiting) == {"p": ["b"]}


def crowded(free):
    """Two movable pods, and a node with so many free slots."""
    others = ",".join(f"{SMALL}@{slot}=team/fixed-{slot}" for slot in range(7 - free))
    nodes = node("n1", f"{SMALL}@0=team/a,{SMALL}@1=team/b"), node("n2", others)
    return DEFRAGMENT, *nodes, movable("team/a", "n1", SMALL), movable("team/b", "n1", SMALL)


def test_the_replacements_must_fit_together_in_what_other_waiting_pods_leave():
    on_n2 = pod("low", SMALL, priority=-1, nodeSelector={"pool": "two"})

    assert chosen(*crowded(2), pod("p", FULL)) == {"p": ["a", "b"]}
    assert chosen(*crowded(1), pod("p", FULL)) == {}
    objects = crowded(2)
    objects[2]["metadata"]["labels"]["pool"] = "two"
    assert chosen(*objects, pod("p", FULL), on_n2) == {}


def test_replacements_keep_to_their_own_rules_among_each_other():
    term = {"topologyKey": "host", "labelSelector": {"matchLabels": {"app": "web"}}}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    pods = [
        movable(f"team/{n}", "n1", SMALL, metadata=owned(app="web"), affinity=apart) for n in "ab"
    ]
    nodes = [node("n1", f"{SMALL}@0=team/a,{SMALL}@1=team/b", labels={"host": "1"})]
    nodes += [node(f"n{n}", f"{SMALL}@6=team/fixed-{n}", labels={"host": str(n)}) for n in (2, 3)]

    assert chosen(DEFRAGMENT, *nodes, *pods, pod("p", FULL)) == {"p": ["a", "b"]}
    assert chosen(DEFRAGMENT, *nodes[:2], *pods, pod("p", FULL)) == {}


def test_the_replacement_of_a_request_by_memory_is_not_tied_to_its_node():
    wish = asking_memory("a", ask(f"nvidia.com/mig-{SMALL}", memory_mib=4000))
    wish["metadata"] |= owned() | {
        "annotations": wish["metadata"]["annotations"] | owned()["annotations"]
    }
    world = EvictingWorld(DEFRAGMENT, node("n1", ""), wish)
    world.run(5)
    assert world.where("a") == "n1"

    world.add(node("n2", f"{SMALL}@6=used"), pod("p", FULL))

    assert victims(world.plan()) == {"p": ["a"]}


def test_a_dry_run_only_reports():
    world = EvictingWorld(policy(eviction="Preempt", dryRun=True), two_gpus(), urgent("p", FULL))

    decided = world.run(120)

    assert (world.gone, world.writes, decided.evictions) == ([], 0, ())
    assert told(decided) == (
        "DryRun: Policy default is a dry run. Otherwise the pod would get 7g.80gb@0 on GPU 0 of "
        "node n1, at the cost of evicting 1 pod (a on 1g.10gb@6 on GPU 0)."
    )
