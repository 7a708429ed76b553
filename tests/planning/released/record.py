"""Prints `recorded.json`: the cluster at moments at which the released agent leaves a doubt.

Run it in a checkout of the release, commit fd18ed5, whose planner and agent it then uses:

    PYTHONPATH=operator:. python PATH/TO/record.py
"""

import json
from copy import deepcopy

import pynvml

from tests.promises.hardware import CREATE
from tests.promises.test_eviction import fragmented
from tests.promises.test_sharing import BOTH, SHARED
from tests.promises.world import EPOCH, LARGE, SMALL, installed

KINDS = "nodes", "pods", "partitionpolicies", "sharingpolicies"


def moment(world):
    objects = {kind: deepcopy(list(world.api.objects[kind].values())) for kind in KINDS}
    return {"now": round(EPOCH + world.loop.now, 3), **objects}


def draining():
    with installed([""]) as world:
        fragmented(world)
        world.until(lambda: world.node.annotation("spec-drain-0"))
        yield "drain asked", moment(world)
        world.until(lambda: not world.node.allocatable(SMALL))
        yield "count lowered", moment(world)


def failing():
    with installed(["", ""]) as world:
        world.node.hardware.fail(CREATE, 0, pynvml.NVML_ERROR_UNKNOWN)
        world.submit(LARGE)
        world.until(lambda: world.node.annotation("status-error-0"))
        yield "create failed", moment(world)


def sharing():
    with installed(["whole", "whole"]) as world:
        policy = {"metadata": {"name": "shared"}, "spec": {"replicas": 2, "devices": BOTH}}
        world.api.create("sharingpolicies", policy)
        world.run(40)
        for _ in range(2):
            world.running(SHARED)
        world.run(40)
        pod = world.submit(SHARED)
        world.until(lambda: world.pods()[pod]["spec"].get("nodeName"))
        yield "sharer bound", moment(world)
        world.until(lambda: world.runs(pod) and "startTime" in world.pods()[pod]["status"])
        world.run(0.5)
        yield "sharer counted", moment(world)


if __name__ == "__main__":
    moments = (item for scenario in (draining, failing, sharing) for item in scenario())
    lines = (f"{json.dumps(name)}: {json.dumps(objects)}" for name, objects in moments)
    print("{", ",\n".join(lines), "}", sep="\n")
