import pytest

from reslice.model.data import data_folder
from tests.cli.saved import H100, as_json, configmap, node, pod, policy, run, save, sharing
from tests.support.storage import EPHEMERAL, claim, mounting, storage_class, volume

ONE_LEFT = node("n1", "4g.40gb@0=used")


@pytest.fixture
def planned(tmp_path):
    return lambda *objects, flags=(): as_json("plan", "-f", save(tmp_path, *objects), *flags)


def served(plan):
    return [placed["pod"] for placed in plan["placements"]]


def reasons(plan):
    return {waiting["pod"]: waiting["reason"] for waiting in plan["waiting"]}


def test_the_json_tells_placements_changes_and_who_waits(planned):
    gpus = node("n1", "1g.10gb@0=used,2g.20gb@4=free", "7g.80gb@0=free")
    pods = pod("ns/a", "3g.40gb"), pod("ns/b", "7g.80gb"), pod("ns/c", "3g.41gb")

    plan = planned(gpus, *pods)

    assert sorted(plan["placements"], key=str) == [
        {"pod": "ns/a", "node": "n1", "slices": [{"gpu": 0, "profile": "3g.40gb", "start": 4}]},
        {"pod": "ns/b", "node": "n1", "slices": [{"gpu": 1, "profile": "7g.80gb", "start": 0}]},
    ]
    assert plan["changes"] == [
        {"node": "n1", "gpu": 0, "create": ["3g.40gb@4"], "destroy": ["2g.20gb@4"]}
    ]
    assert reasons(plan) == {"ns/c": "UnknownProfile"}
    assert plan["evictions"] == plan["holds"] == plan["estimated"] == []


def test_whole_gpus_and_shares_are_placed(planned):
    shared = sharing(replicas=2, devices={"profiles": ["7g.80gb"]}, resourceName="a.io/half")
    pods = pod("ns/a", limits={"nvidia.com/gpu": 1}), pod("ns/b", limits={"a.io/half": 1})
    objects = node("n1", "7g.80gb@0=free", ""), shared, *pods

    plan = planned(*objects, flags=["--mig-mode", "Auto"])

    assert [placed["slices"] for placed in plan["placements"]] == [
        [{"gpu": 1, "profile": "whole", "start": 0}],
        [{"gpu": 0, "profile": "7g.80gb", "start": 0, "resource": "a.io/half", "shares": 1}],
    ]
    assert plan["changes"] == [{"node": "n1", "gpu": 1, "create": ["whole"], "destroy": []}]
    assert reasons(planned(*objects)) == {"ns/a": "MigOn"}
    assert "add --mig-mode Auto" in planned(*objects)["warnings"][1]


def test_gpus_without_mig_are_estimated_from_their_pods(planned):
    gpus = node("n1", product="NVIDIA-L4", count=2, allocatable={"nvidia.com/gpu": "2"})
    one = {"nvidia.com/gpu": 1}
    pods = pod("ns/a", limits=one, nodeName="n1"), pod("ns/b", limits=one), pod("ns/c", limits=one)

    plan = planned(gpus, *pods)

    assert (served(plan), reasons(plan)) == (["ns/b"], {"ns/c": "Full"})


def test_only_a_pod_that_is_not_bound_gated_terminating_or_finished_waits(planned):
    plan = planned(
        node("n1", "1g.10gb@0=used"),
        pod("typed", "1g.10gb"),
        pod("bound", "1g.10gb", nodeName="n1"),
        pod("gated", "1g.10gb", schedulingGates=[{"name": "kueue"}]),
        pod("leaving", "1g.10gb", metadata={"deletionTimestamp": "2025-01-01T00:00:00Z"}),
        pod("done", "1g.10gb", status={"phase": "Succeeded"}),
    )

    assert (served(plan), plan["waiting"]) == (["default/typed"], [])


def test_a_typed_bound_pod_holds_the_used_slice_and_claims_no_second_one(planned):
    gpu = node("n1", "3g.40gb@0=used,3g.40gb@4=free")

    plan = planned(gpu, pod("old", "3g.40gb", nodeName="n1"), pod("new", "3g.40gb"))

    assert (served(plan), plan["changes"]) == (["default/new"], [])


def test_what_a_node_does_not_state_is_unlimited_and_what_it_states_counts(planned):
    hungry = pod("a", "1g.10gb", limits={"cpu": 64, "memory": "1Ti", "ephemeral-storage": "1Ti"})

    assert served(planned(node("n1", ""), hungry)) == ["default/a"]
    small = node("n1", "", allocatable={"cpu": 8})
    assert reasons(planned(small, hungry)) == {"default/a": "NodeFiltered"}


def test_a_priority_class_among_the_files_decides_who_is_served(planned):
    pods = pod("a", "3g.40gb"), pod("b", "3g.40gb", priorityClassName="high")
    high = {"kind": "PriorityClass", "metadata": {"name": "high"}, "value": 100}

    assert served(planned(ONE_LEFT, *pods, high)) == ["default/b"]
    assert "PriorityClass high was not found" in str(planned(ONE_LEFT, *pods)["warnings"])


def test_a_typed_pod_queues_behind_saved_ones(planned):
    saved = pod("z", "3g.40gb", metadata={"creationTimestamp": "2025-01-01T00:00:00Z"})
    later = pod("other", metadata={"creationTimestamp": "2025-01-01T00:00:30Z"})

    assert served(planned(ONE_LEFT, pod("a", "3g.40gb"), saved, later)) == ["default/z"]


def test_a_claim_that_was_not_saved_does_not_keep_its_pod_waiting(planned):
    claiming = pod("a", "3g.40gb", **mounting("data"))

    assert served(planned(ONE_LEFT, claiming)) == ["default/a"]


@pytest.mark.parametrize(
    ("saved", "reason"),
    [
        ([], "Fragmented"),
        ([claim("other")], "NodeFiltered"),
        ([claim("data"), volume("other")], "NodeFiltered"),
        ([claim("data"), volume()], "Evicting"),
        ([claim("data")], "Evicting"),
        ([claim("data", None, of_class="a")], "Evicting"),
        ([claim("data", None, of_class="a"), storage_class("a", "Immediate")], "NodeFiltered"),
    ],
)
def test_a_pod_evicts_only_if_its_claim_is_among_the_files(planned, saved, reason):
    gpus = node("n1", "1g.10gb@0=used", notes={"status-holders-0": "1g.10gb@0=team/victim"})
    victim = pod("team/victim", "1g.10gb", nodeName="n1")
    urgent = pod("team/urgent", "7g.80gb", priority=1000, **mounting("data"))

    plan = planned(policy(eviction="Preempt"), gpus, victim, urgent, *saved)

    assert reasons(plan) == {"team/urgent": reason}
    assert bool(plan["evictions"]) == (reason == "Evicting")


@pytest.mark.parametrize(("metadata", "placed"), [({}, ["default/a"]), ({"uid": "u"}, [])])
def test_only_a_typed_pod_needs_no_claim_for_its_ephemeral_volume(planned, metadata, placed):
    scratching = pod("a", "3g.40gb", metadata=metadata, volumes=[EPHEMERAL])

    assert served(planned(ONE_LEFT, scratching, claim("other"))) == placed


def test_a_policy_and_a_table_among_the_files_apply(planned):
    table = configmap(f"- models: [{H100}]\n  allowedGeometries: [{{1g.10gb: 7}}, {{7g.80gb: 2}}]")
    objects = node("n1", ""), pod("a", "3g.40gb")

    elsewhere = planned(*objects, policy(nodeSelector={"matchLabels": {"pool": "other"}}))
    restricted = planned(*objects, table, policy())

    assert reasons(elsewhere) == {"default/a": "NoManagedNode"}
    assert reasons(restricted) == {"default/a": "GeometryForbids"}
    assert "skipped {7g.80gb: 2}" in restricted["warnings"][0]


def test_a_dry_run_shows_what_would_change(planned):
    plan = planned(ONE_LEFT, pod("a", "3g.40gb"), policy(dryRun=True))

    assert plan["changes"] == [
        {"node": "n1", "gpu": 0, "create": ["3g.40gb@4"], "destroy": [], "dryRun": True}
    ]
    assert reasons(plan) == {"default/a": "DryRun"}


def test_whole_gpus_stay_whole_until_the_flag_asks_what_mig_would_give(planned):
    objects = node("n1", count=1, allocatable={"nvidia.com/gpu": 1}), pod("a", "7g.80gb")

    kept, enabled = planned(*objects), planned(*objects, flags=["--mig-mode", "Enable"])

    assert (reasons(kept), kept["estimated"]) == ({"default/a": "MigOff"}, ["n1"])
    assert "--mig-mode Enable" in str(kept["warnings"])
    assert enabled["changes"] == [
        {"node": "n1", "gpu": 0, "create": ["7g.80gb@0"], "destroy": ["whole"]}
    ]


@pytest.mark.parametrize(
    ("raw", "warning"),
    [
        (node("n2", "", product="NVIDIA-X900"), "Node n2: no MIG profiles are known"),
        (node("n2", "9g@x=used"), "Node n2: GPU 0: annotation reslice.dev/status-gpu-0 is garbled"),
        (policy(dryrun=True), "does not know 'dryrun'"),
        (configmap("[]", namespace="default"), "it belongs in reslice-system"),
        ({"kind": "Job", "spec": {"template": pod("j", "1g.10gb")}}, "Skipped 1 Job"),
    ],
)
def test_what_is_left_out_gets_a_warning_and_the_rest_is_planned(planned, raw, warning):
    plan = planned(ONE_LEFT, pod("a", "3g.40gb"), raw)

    assert served(plan) == ["default/a"]
    assert warning in "\n".join(plan["warnings"])


def test_the_example_is_drawn_before_and_after_and_called_an_estimate():
    shown = run("plan", "-f", data_folder("examples") / "cluster").stdout

    assert shown.startswith("Estimate: 2 GPUs would change. 3 of 4 waiting pods would be served.")
    lines = [line.replace("│", " ").split() for line in shown.splitlines()]
    at = next(n for n, line in enumerate(lines) if line[:3] == ["hopper", "GPU", "0:"])
    assert lines[at + 1 : at + 5] == [
        ["before", "1g.10gb", "1g.10gb", "·", "·", "2g.20gb", "·", "·"],
        ["notebook", "free", "free"],
        ["after", "1g.10gb", "1g.10gb", "2g.20gb", "3g.40gb"],
        ["notebook", "free", "rank", "train"],
    ]


def test_a_large_plan_fits_on_a_few_screens(tmp_path):
    nodes = (node(f"n{number}", "") for number in range(100))
    pods = (pod(f"ns{number}/p", "7g.80gb") for number in range(300))

    shown = run("plan", "-f", save(tmp_path, *nodes, *pods)).stdout

    assert "100 GPUs would change" in shown
    assert "and 84 more" in shown
    assert len(shown.splitlines()) < 180


def test_names_are_neither_markup_nor_escapes(tmp_path):
    objects = node("[/bold]\x1b[2J", ""), pod("[red]\x1b]0;x\x07", "7g.80gb")

    shown = run("plan", "-f", save(tmp_path, *objects)).stdout

    assert "[/bold]" in shown
    assert "[red]" in shown
    assert "\x1b" not in shown


def test_the_picture_shows_a_faulty_slice_as_such_whether_or_not_it_is_held(tmp_path):
    notes = {"status-holders-0": "2g.20gb@0=ns/job"}
    gpu = node("n1", "2g.20gb@0=faulty,1g.10gb@2=faulty", notes=notes)

    shown = run("plan", "-f", save(tmp_path, gpu, pod("new", "3g.40gb"))).stdout

    assert shown.count("│    faulty job   │ faulty │") == 2
