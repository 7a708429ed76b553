"""Whatever an annotation or the ConfigMap says, the commands end well and print only text."""

import json

import pytest

from tests.cli.saved import H100, configmap, pod, run, save
from tests.support.builders import node

ESCAPE = "\x1b[2J\x9b2J\x07\r\N{RIGHT-TO-LEFT OVERRIDE}[/bold]"
GPUS = "1g.10gb@0=ns/holder,2g.20gb@4", "3g.40gb@4=ns/other"
PODS = pod("ns/fits", "3g.40gb"), pod("ns/waits", "7g.80gb")
COMMANDS = [["plan"], ["plan", "-o", "json"], ["explain", "waits"], ["explain", "fits"]]
HARDWARE = node("n1", *GPUS)["metadata"]["annotations"]["reslice.dev/hardware"]


def reservation(*slices, uid="ns/waits", **fields):
    return json.dumps([{"pod": ESCAPE, "uid": uid, "slices": slices, "until": 2**39, **fields}])


def fault(**fields):
    return json.dumps([{"gpu": 0, "uuid": ESCAPE, "xid": 2**63, **fields}])


def shown(*arguments):
    done = run(*arguments)
    assert done.output.replace("\n", "").isprintable()
    return done


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("hardware", HARDWARE.replace("NVIDIA", json.dumps(ESCAPE)[1:-1])),
        ("hardware", ESCAPE),
        ("status-gpu-0", f"1g.10gb@0={ESCAPE},2g.20gb@4=free"),
        ("status-gpu-0", "9g.99gb@999=free"),
        ("status-gpu-99", "whole=free"),
        ("status-holders-0", f"1g.10gb@0=ns/{ESCAPE},9g.99gb@999=ns/waits"),
        ("status-holders-99", "whole=ns/waits"),
        ("status-error", ESCAPE),
        ("status-error-1", ESCAPE),
        ("status-error-99", ESCAPE),
        ("status-other-plugin", ESCAPE),
        ("status-plan", ESCAPE),
        ("status-faults", fault(gpu=63)),
        ("status-faults", fault(instance="9g.99gb@99")),
        ("spec-plan", ESCAPE),
        ("spec-policy", json.dumps({"name": ESCAPE, "migMode": ESCAPE})),
        ("spec-gpu-0", ESCAPE),
        ("spec-gpu-0", "9g.99gb@999"),
        ("spec-gpu-99", "whole"),
        ("spec-drain-0", "9g.99gb@999"),
        ("spec-reservations", reservation("0:1g.10gb@0", uid="another")),
        ("spec-reservations", reservation("99:7g.80gb@0")),
        ("spec-reservations", reservation("99:7g.80gb@0", held=True)),
        ("spec-reservations", reservation("0:7g.80gb@999", held=True)),
        ("spec-reservations", reservation("0:whole", held=True)),
    ],
    ids=lambda text: ascii(text)[:30],
)
def test_a_forged_annotation_neither_breaks_a_command_nor_steers_the_terminal(tmp_path, key, text):
    path = save(tmp_path, node("n1", *GPUS, notes={key: text}), *PODS)

    assert [shown(*command, "-f", path).exit_code for command in COMMANDS] == [0] * len(COMMANDS)


@pytest.mark.parametrize(("geometry", "status"), [({"9g.99gb": 1}, 0), ({ESCAPE: 1}, 2)])
def test_a_table_does_not_steer_the_terminal(tmp_path, geometry, status):
    table = configmap(json.dumps([{"models": [H100, ESCAPE], "allowedGeometries": [geometry]}]))
    table["data"] = {ESCAPE: table["data"]["table.yaml"]}
    path = save(tmp_path, table, node("n1", *GPUS), *PODS)

    for command in (*COMMANDS, ["geometries"], ["geometries", "--configmap"]):
        done = shown(*command, "-f", path)
        assert (done.exit_code, "[2J" in done.output) == (status, True)
