"""Gangs and work without pods in `plan`, `explain` and `status`, and `reslice kueue`."""

import yaml

from tests.cli.saved import as_json, complaint, node, pod, policy, run, save, sharing
from tests.support import gangs

G3 = "3g.40gb"


def test_carves_for_a_workload_are_among_the_changes(tmp_path):
    saved = save(tmp_path, node("n1", "", ""), policy(), gangs.workload("train", 3, G3))

    planned = as_json("plan", "-f", saved)

    assert sum(len(change["create"]) for change in planned["changes"]) == 3
    assert (planned["placements"], planned["waiting"], planned["warnings"]) == ([], [], [])
    (gang,) = planned["gangs"]
    assert (gang["name"], gang["state"], gang["expected"]) == ("team/train", "Placed", 3)
    assert as_json("status", "-f", saved)["gangs"] == [gang]
    assert as_json("status", "-f", saved, "-n", "other")["gangs"] == []
    for command in ["plan"], ["status"], ["explain", "workload/train"], ["explain", "team/train"]:
        text = " ".join(run(*command, "-f", saved).stdout.split())
        assert "It is about to get 3 x 3g.40gb on n1, for 3 pods." in text


def test_explain_says_why_nothing_is_carved_for_a_group(tmp_path):
    poor, large = (
        gangs.workload("poor", 1, G3, gangs.NO_QUOTA),
        gangs.volcano_group("large", 3, {G3: 3}),
    )
    saved = save(tmp_path, node("n1", ""), poor, large)

    told = [as_json("explain", name, "-f", saved) for name in ("poor", "podgroup/large")]

    assert [it["reason"] for it in told] == ["NotAdmitted", "NoRoomForGang"]
    assert told[0]["message"] == "Nothing is carved for it: it waits for quota."


def test_a_pod_behind_kueues_gate_is_told_of_its_workload(tmp_path):
    marks = {"labels": {"kueue.x-k8s.io/pod-group-name": "train"}}
    member = pod(
        "team/p", G3, metadata=marks, schedulingGates=[{"name": "kueue.x-k8s.io/admission"}]
    )
    saved = save(tmp_path, node("n1", ""), gangs.workload("train", 2, G3), member)

    assert "about to get 2 x 3g.40gb" in as_json("explain", "p", "-f", saved)["message"]


def test_a_group_as_people_type_it(tmp_path):
    typed = tmp_path / "typed.yaml"
    typed.write_text(
        "apiVersion: scheduling.volcano.sh/v1beta1\nkind: PodGroup\n"
        "metadata:\n  name: g\n  labels:\nspec:\n  minMember: '2'\n  queue:\n"
        "  minResources: {nvidia.com/mig-3g.40gb: 2, cpu: 0.5}\nstatus:\n"
    )

    planned = as_json("plan", "-f", save(tmp_path, node("n1", "")), "-f", typed)

    assert [(it["name"], it["state"]) for it in planned["gangs"]] == [("default/g", "Placed")]


def test_a_malformed_object_is_skipped_with_a_warning(tmp_path):
    bad = gangs.workload("bad", "some", G3)
    saved = save(tmp_path, node("n1", ""), policy(), bad, pod("p", G3))

    planned = as_json("plan", "-f", saved)

    assert len(planned["placements"]) == 1
    assert [it.partition(":")[0] for it in planned["warnings"]] == ["Ignored Workload team/bad"]


def transformations(*arguments):
    done = run("kueue", *arguments)
    rows = yaml.safe_load(done.stdout)["resources"]["transformations"]
    assert {row["strategy"] for row in rows} == {"Replace"}
    return {row["input"]: row["outputs"] for row in rows}, done.stdout


def test_kueue_gets_a_transformation_for_every_profile_and_share(tmp_path):
    nodes = node("h100", ""), node("a30", "", product="NVIDIA-A30")
    shares = sharing(replicas=2, resourceName="example.com/half", devices={"profiles": ["1g.6gb"]})

    rows, text = transformations("-f", save(tmp_path, *nodes, shares), "--resource", "a.b/mem")

    sizes = {name: outputs.get("a.b/mem") for name, outputs in rows.items()}
    assert {
        "nvidia.com/mig-1g.10gb.me": "10Gi",
        "nvidia.com/mig-7g.80gb": "80Gi",
        "nvidia.com/mig-4g.24gb": "24Gi",
        "nvidia.com/gpu": "80Gi",
        "example.com/half": "3Gi",
        "reslice.dev/gpu-memory": "1",
        "reslice.dev/gpu-cores": None,
    }.items() <= sizes.items()
    assert "# nvidia.com/gpu is 24Gi to 80Gi here" in text


def test_kueue_refuses_a_cluster_without_gpus_and_a_bad_name(tmp_path):
    assert "no node with GPUs" in complaint("kueue", "-f", save(tmp_path, policy()))
    saved = save(tmp_path, node("n1", ""))
    assert "not a resource name" in complaint("kueue", "-f", saved, "--resource", "a\nb: c")
