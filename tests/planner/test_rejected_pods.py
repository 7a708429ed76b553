"""Which refused pods are told that nothing will replace them, in virtual time."""

import asyncio
import time

from reslice.kube.api import PODS, SHARING_POLICIES
from tests.kube.virtual import in_virtual_time
from tests.planner.cluster import LARGE, Cluster
from tests.support.builders import pod, sharing


def told(cluster):
    events = (raw for raw in cluster.objects["events"].values() if raw["reason"] == "NotReplaced")
    return [event["involvedObject"]["name"] for event in events]


def refused(name, *profiles, reason="UnexpectedAdmissionError", **options):
    return pod(
        name, *profiles, nodeName="n1", status={"phase": "Failed", "reason": reason}, **options
    )


@in_virtual_time
async def test_only_a_refused_bare_slice_pod_is_told_to_come_again_and_only_once():
    cluster = Cluster("n1")
    touched = {"managedFields": [{"time": time.strftime("%FT%TZ", time.gmtime(time.time()))}]}
    for raw in (
        refused("bare", LARGE),
        refused(
            "rebooted", LARGE, reason="OutOfnvidia.com/mig-7g.80gb", age=9999, metadata=touched
        ),
        refused("owned", LARGE, metadata={"ownerReferences": [{"controller": True}]}),
        refused("evicted", LARGE, reason="Evicted"),
        refused("no-slices"),
        refused("long-ago", LARGE, age=9999),
    ):
        cluster.put(PODS, raw)
    replica = await cluster.start()
    assert told(cluster) == ["bare", "rebooted"]
    assert "delete it and create it again" in cluster.events("NotReplaced")[0]

    replica.kill()
    replica = await cluster.start()
    before = len(cluster.writes())
    await asyncio.sleep(3600)
    cluster.objects["events"].clear()
    replica.kill()
    await cluster.start()
    assert len(cluster.events("NotReplaced")) == 2
    assert not [write for write in cluster.writes()[before:] if "/events" in write.path]


@in_virtual_time
async def test_shares_are_known_by_their_policys_name_and_not_by_the_kubelets_words():
    cluster = Cluster("n1")
    cluster.put(SHARING_POLICIES, sharing(replicas=2, resourceName="example.com/share"))
    for resource in "nvidia.com/gpu", "example.com/share", "example.com/fpga":
        raw = refused(resource.partition("/")[2], requests={resource: 1})
        raw["status"]["message"] = "no time slice is left" if "fpga" in resource else "unhealthy"
        cluster.put(PODS, raw)
    await cluster.start()
    assert told(cluster) == ["gpu", "share"]
