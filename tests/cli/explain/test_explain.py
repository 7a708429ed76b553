import pytest

from tests.cli.saved import as_json, complaint, node, pod, run, save, sharing

HOLDERS = {"status-holders-0": "1g.10gb@0=x/a,1g.10gb@1=x/b,1g.10gb@5=other/blocker"}
OBJECTS = [
    node("split", "1g.10gb@0=used,1g.10gb@1=used,1g.10gb@5=used", notes=HOLDERS),
    *(node(f"a30-{number}", "", product="NVIDIA-A30") for number in range(40)),
    pod("team/large", "3g.40gb"),
    pod("team/small", "1g.6gb"),
    pod("other/blocker", "1g.10gb", nodeName="split"),
    pod("team/gated", "1g.10gb", schedulingGates=[{"name": "kueue"}]),
    pod("team/done", "1g.10gb", status={"phase": "Failed"}),
    pod("fpga", limits={"a.io/fpga": 1}),
    pod("other/done", "1g.10gb", status={"phase": "Succeeded"}),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save(tmp_path_factory.mktemp("explain"), *OBJECTS)


def test_the_nearest_node_comes_first_with_its_blockers_of_any_namespace(saved):
    answer = as_json("explain", "team/large", "-f", saved)

    nearest = answer["nodes"][0]
    assert (answer["state"], answer["reason"], len(answer["nodes"])) == (
        "Waiting",
        "Fragmented",
        41,
    )
    assert (nearest["node"], nearest["reason"]) == ("split", "Fragmented")
    assert nearest["blockers"] == [
        {"gpu": 0, "profile": "1g.10gb", "start": 5, "pod": "other/blocker"}
    ]
    assert nearest["remedy"]


def test_pods_that_wait_for_whole_gpus_or_shares_are_explained(tmp_path):
    gpus = node("n1", "whole=used", "whole=free", notes={"status-holders-0": "whole=other/a"})
    one, half = {"nvidia.com/gpu": 1}, {"a.io/half": 1}
    pods = pod("other/a", limits=one, nodeName="n1"), pod("b", limits=one), pod("c", limits=half)
    shared = sharing(replicas=2, devices={"gpus": [1]}, resourceName="a.io/half")
    saved = save(tmp_path, gpus, shared, *pods)

    assert "In the way: GPU 0, pod other/a" in run("explain", "b", "-f", saved).stdout
    assert "about to get 1 share of GPU 1 of node n1" in run("explain", "c", "-f", saved).stdout


def test_nodes_with_the_same_verdict_share_a_line(saved):
    shown = run("explain", "large", "-f", saved).stdout

    assert "1g.10gb@5 on GPU 0, pod other/blocker" in shown
    assert "UnknownProfile: 40 nodes" in shown
    assert len(shown.splitlines()) < 20


@pytest.mark.parametrize(
    ("name", "state", "words"),
    [
        (["pod/small"], "Placed", "is about to get 1g.6gb@"),
        (["blocker"], "Bound", "holds 1g.10gb@5 on GPU 0 of node split"),
        (["gated"], "Gated", "scheduling gates"),
        (["fpga"], "NoSlices", "only for a.io/fpga"),
        (["done", "-n", "team"], "Finished", "has failed"),
        (["done", "-n", "other"], "Finished", "has finished"),
    ],
)
def test_a_pod_that_does_not_wait_is_told_what_it_does(saved, name, state, words):
    assert as_json("explain", *name, "-f", saved)["state"] == state
    assert words in run("explain", *name, "-f", saved).stdout


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("larg", "there is no pod 'larg'; did you mean team/large?"),
        ("x/blocker", "in namespace 'x'; did you mean other/blocker?"),
        ("done", "team/done, other/done; add -n"),
    ],
)
def test_a_name_that_is_not_one_pod_is_bad_input(saved, name, words):
    assert words in complaint("explain", name, "-f", saved)


HOOK = {"exitCode": 128, "reason": "StartError", "message": "fork/exec nvidia-cdi-hook: no file"}
KILLED = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}


def containers(phase, state, key="containerStatuses", **more):
    done = {"name": "first", "state": {"terminated": {"exitCode": 0}}}
    return {"phase": phase, key: [done, {"name": "main", "state": state, **more}]}


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (
            containers("Failed", {"terminated": HOOK}),
            "again: container main ended with exit code 128 (StartError: fork/exec nvidia-cdi-hook",
        ),
        (containers("Failed", KILLED, "initContainerStatuses"), "exit code 137 (OOMKilled)."),
        (
            containers("Failed", KILLED)
            | {"reason": "UnexpectedAdmissionError", "message": "/dev/nvidia0 is missing"},
            "again: UnexpectedAdmissionError: /dev/nvidia0 is missing.",
        ),
        (
            containers("Failed", KILLED)
            | {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "Evict"}]},
            "again: Evict.",
        ),
        ({"phase": "Failed", "containerStatuses": "many"}, "its status does not say why"),
        ({"phase": "Failed", "message": "a\x1b[2Jb"}, "again: a [2Jb."),
        (
            containers(
                "Pending", {"waiting": {"reason": "CreateContainerError", "message": "CDI"}}
            ),
            "But container main cannot start: CreateContainerError: CDI.",
        ),
        (
            containers(
                "Running",
                {"waiting": {"reason": "CrashLoopBackOff"}},
                lastState={"terminated": HOOK},
            ),
            "is in CrashLoopBackOff, and last ended with exit code 128 (StartError",
        ),
    ],
)
def test_a_pod_that_failed_or_cannot_start_is_told_why(tmp_path, status, words):
    saved = save(tmp_path, node("n1", ""), pod("p", "1g.10gb", nodeName="n1", status=status))

    assert words in as_json("explain", "p", "-f", saved)["message"]


def test_a_container_that_is_being_created_is_no_trouble(tmp_path):
    status = containers("Pending", {"waiting": {"reason": "ContainerCreating"}})
    saved = save(tmp_path, node("n1", ""), pod("p", "1g.10gb", nodeName="n1", status=status))

    assert "But" not in as_json("explain", "p", "-f", saved)["message"]


def test_a_hint_is_only_for_the_pod_that_was_asked_about(tmp_path):
    pods = pod("slice", "1g.10gb"), pod("typo", "1g.11gb")
    path = save(tmp_path, node("n1", "whole=free"), *pods)

    def has_hint(name):
        return "--mig-mode Enable" in str(as_json("explain", name, "-f", path)["warnings"])

    assert (has_hint("slice"), has_hint("typo")) == (True, False)


def test_a_pod_past_a_limit_is_told_so_and_holds_up_no_other(tmp_path):
    tolerations = [{"key": f"k{number}", "operator": "Exists"} for number in range(5000)]
    pods = pod("absurd", "7g.80gb", tolerations=tolerations), pod("usual", "1g.10gb")
    path = save(tmp_path, node("n1", ""), *pods)

    answer = as_json("explain", "absurd", "-f", path)

    assert (answer["reason"], answer["nodes"]) == ("TooComplex", [])
    assert answer["message"] == "It has 5,000 tolerations, and reslice plans for at most 256."
    assert as_json("explain", "usual", "-f", path)["state"] == "Placed"
