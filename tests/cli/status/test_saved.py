"""`reslice status` on saved objects."""

import json
import re

import pytest

from benchmarks.clusters import big_cluster
from tests.cli.saved import as_json, as_list, complaint, run, save
from tests.support.builders import START, asking, node, pod, policy, running, sharing

SHARED = "example.com/gib"
RULE = {"policy": "shared", "gpus": [0], "resourceName": SHARED, "shareMiB": 1024}


def shared_node(name="n"):
    notes = {"spec-sharing": json.dumps([RULE]), "status-shares-0": f"whole={SHARED}:30/80"}
    return node(name, "whole=team/a", notes=notes)


def sharers(name="n"):
    return [
        running("team/a", name, requests={SHARED: "10"}),
        running("lab/b", name, requests={SHARED: "20"}),
    ]


@pytest.fixture
def status(tmp_path):
    """The text and the JSON."""

    def both(*objects, flags=()):
        arguments = "status", "-f", save(tmp_path, *objects), *flags
        done = run(*arguments)
        assert done.exit_code == 0, done.output
        return done.stdout, as_json(*arguments)

    return both


def test_a_gpu_is_drawn_with_its_holders(status):
    busy = node("n", "1g.10gb@0=ml/a-rather-long-name,1g.10gb@1,3g.40gb@4=ml/train")

    text, document = status(policy(), busy, node("cpu", labels={"nvidia.com/gpu.present": "false"}))

    assert text.splitlines() == [
        "1 node with 1 GPU, 2 of 3 devices in use, 0 pods waiting.",
        "",
        "n (policy default)",
        "  GPU 0: NVIDIA H100 80GB HBM3",
        "  │1g.10gb │1g.10gb │   ·    │   ·    │              3g.40gb              │",
        "  │a-rather│  free  │        │        │               train               │",
        "    1g.10gb@0: ml/a-rather-long-name",
    ]
    assert document["summary"]["devices"] == {
        "1g.10gb": {"used": 1, "free": 1},
        "3g.40gb": {"used": 1},
    }
    assert document["nodes"][0]["gpus"][0]["devices"][2] == {
        "profile": "3g.40gb",
        "start": 4,
        "state": "used",
        "holder": "ml/train",
        "shares": None,
    }


def test_what_is_in_flight_is_what_the_node_says_not_what_a_plan_would_do(status):
    hold = {"pod": "ml/big", "uid": "uid-ml/big", "slices": ["0:7g.80gb@0"], "held": True}
    holds = [hold | {"until": START + 60, "victims": ["uid-ml/small"]}]
    holds.append(hold | {"pod": "ml/lapsed", "uid": "u", "until": START - 1})
    notes = {
        "spec-gpu-0": "1g.10gb@0",
        "spec-gpu-1": "3g.40gb@4",
        "spec-drain-0": "1g.10gb@0",
        "spec-reservations": json.dumps(holds),
    }
    busy = node("n", "1g.10gb@0=ml/small", "2g.20gb@4", notes=notes)

    text, document = status(policy(), busy, running("ml/small", "n", "1g.10gb"))

    assert text.splitlines()[-4:] == [
        "  Changing GPU 1: remove 2g.20gb@4; create 3g.40gb@4",
        "  Draining 1g.10gb@0 on GPU 0",
        "  Holding 7g.80gb@0 on GPU 0 for ml/big, until 2027-01-15T08:01:00Z",
        "  Evicting ml/small for ml/big",
    ]
    (found,) = document["nodes"]
    assert [change["gpu"] for change in found["changes"]] == [1]
    assert found["evictions"] == [{"pod": "ml/small", "for": "ml/big", "terminating": False}]


@pytest.mark.parametrize("selector", [{}, {"pool": "other"}], ids=["managed", "observed"])
@pytest.mark.parametrize(
    ("subject", "problem"),
    [
        (node("n", "", ready=False), "it is not ready"),
        (node("n", "", unschedulable=True), "it is cordoned"),
        (node("n"), "no agent has reported its GPUs"),
        (node("n", notes={"status-error": "NVML is missing"}), "NVML is missing"),
        (node("n", "", notes={"status-other-plugin": "x.sock"}), "plugin serves it: x.sock"),
        (node("n", "", notes={"status-gpu-0": "what?"}), "status-gpu-0 is garbled"),
        (
            node("n", "whole=faulty", notes={"status-faults": '[{"gpu":0,"uuid":"u","xid":79}]'}),
            "GPU 0: it is out of use after XID 79",
        ),
    ],
)
def test_each_problem_is_named_once(status, selector, subject, problem):
    text, _ = status(policy(nodeSelector={"matchLabels": selector}), subject)

    assert text.count(problem) == 1
    assert "1 node with problems" in text


def test_a_layout_that_fits_no_grid_is_listed_and_text_stays_text(status):
    text, _ = status(policy(), node("n", "9g.99gb@3=ml/[red]\x1b[2Jx"))

    assert "9g.99gb@3=[red] [2Jx" in text
    assert "\x1b" not in text


def test_waiting_pods_have_their_reasons_and_a_namespace_narrows_them(status):
    full = policy(), node("n", "4g.40gb@0=ml/x"), pod("ml/big", "7g.80gb"), pod("a/b", "1g.10gb")

    text, document = status(*full)
    _, narrowed = status(*full, flags=["-n", "a"])

    (waiting,) = document["waiting"]
    assert f"ml/big: {waiting['reason']}\n    {waiting['message']}" in text
    assert (narrowed["waiting"], [p["pod"] for p in narrowed["placements"]]) == ([], ["a/b"])


def test_without_an_agent_allowances_come_from_the_pods_and_it_says_so(status):
    objects = sharing(resourceName=SHARED, shareMiB=1024), shared_node(), *sharers()

    text, document = status(*objects, asking("team/later", SHARED))

    assert f"30/80 {SHARED}" in text
    assert "Allowances from the pods' requests, and no usage: the agent was not asked" in text
    assert re.search(r"lab/b +\(all\) +- +example.com/gib +20480 MiB\n", text)
    usage = document["nodes"][0]["usage"]
    assert usage["source"] == "pods"
    assert [(c["pod"], c["allowanceMiB"], c["memoryMiB"]) for c in usage["containers"]] == [
        ("lab/b", 20480, None),
        ("team/a", 10240, None),
    ]


def test_no_allowance_is_claimed_for_a_device_that_keeps_an_older_shape(status):
    edited = shared_node()
    edited["metadata"]["annotations"]["reslice.dev/status-shares-0"] = f"whole={SHARED}:30/40"

    _, document = status(edited, *sharers())

    assert [c["allowanceMiB"] for c in document["nodes"][0]["usage"]["containers"]] == [None] * 2


def test_many_nodes_get_a_summary_and_named_ones_a_picture(tmp_path):
    path = tmp_path / "big.json"
    broken = [node(f"bad-{n}", "", notes={"status-error": f"error {n}"}) for n in range(30)]
    path.write_text(json.dumps(as_list(*big_cluster(30, 200, full=True), *broken)))

    summary = run("status", "-f", path).stdout
    named = run("status", "node/node-00007", "-f", path).stdout

    assert summary.startswith("60 nodes with 270 GPUs")
    assert "... and 22 more" in summary
    assert len(summary.splitlines()) < 50
    assert summary.count(": Fragmented\n") == named.count(": Fragmented\n") == 1
    assert [text.count("  GPU ") for text in (summary, named)] == [0, 8]
    assert run("status", "-f", path, "-o", "wide").stdout.count("  GPU ") == 270


def test_bad_input_is_named(tmp_path):
    path = save(tmp_path, node("gpu-1", ""))

    assert "no node 'gpu1'; did you mean gpu-1?" in complaint("status", "gpu1", "-f", path)
    assert "leave out -f" in complaint("status", "--watch", "-f", path)
