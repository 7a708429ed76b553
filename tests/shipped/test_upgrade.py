"""From the released image and manifests to the working tree's, under running pods."""

import json
from contextlib import suppress

import pytest

from tests.shipped import installing, pods
from tests.shipped.cluster import NEWEST, OLDEST
from tests.shipped.commands import wait_for
from tests.shipped.installing import OURS, node_annotations
from tests.shipped.platforms import GpuOperator, HostDriver

SHARE = "nvidia.com/gpu.shared"
PINNED = "driver.source=gpu-operator"
ONE_ENTRY = "the webhook may change only the caBundle of its configuration"
CARVED, WHOLE, SHARED, FAULTY = range(4)
REQUESTS = {
    "slice": ("nvidia.com/mig-4g.40gb", 1),
    "whole": (pods.WHOLE, 1),
    "share": (SHARE, 1),
    "by-memory": ("reslice.dev/gpu-memory", "10Gi"),
}


def agent_state(cluster):
    return json.loads(cluster.node.path("/var/lib/reslice/state.json").read_text())


def stored(cluster):
    """Return all that reslice keeps. It would write other values if it could not read these."""
    # A release may reword an error, or learn more about the same GPUs, which the seal covers.
    free = "reslice.dev/status-error", "reslice.dev/hardware", "reslice.dev/status-seal"
    annotations = {k: v for k, v in node_annotations(cluster).items() if not k.startswith(free)}
    certificates = cluster.get(f"{OURS} secret reslice-webhook-certificates")["data"]
    return {
        "node": annotations,
        "agent": agent_state(cluster),
        "certificates": certificates,
        "pods": {
            it["metadata"]["name"]: it["metadata"]["annotations"] for it in cluster.get("pods")
        },
    }


def but_for_additions(new, old):
    """Return `new` without the keys that `old` lacks, at any depth."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: but_for_additions(new[key], old[key]) for key in old if key in new}
    return new


def settled(cluster):
    annotations, allocations = node_annotations(cluster), agent_state(cluster)["allocations"]
    return (
        annotations["reslice.dev/spec-plan"] == annotations.get("reslice.dev/status-plan")
        and "reslice.dev/spec-reservations" not in annotations
        and all(allocation.get("pod") for allocation in allocations.values())
    )


def bundles(cluster):
    entries = cluster.get("mutatingwebhookconfiguration reslice")["webhooks"]
    return [entry["clientConfig"].get("caBundle") for entry in entries]


@pytest.mark.parametrize(
    ("version", "install", "platform", "kept", "dropped"),
    [
        (NEWEST, installing.with_kustomize, HostDriver, "webhook", ()),
        (OLDEST, installing.with_helm, GpuOperator, "webhook.enabled=true", (PINNED,)),
    ],
    ids=["kustomize-host-driver-newest", "helm-gpu-operator-oldest"],
)
def test_an_upgrade_disturbs_nothing_and_reads_all_that_was_stored(
    new_cluster, released, working_tree, version, install, platform, kept, dropped
):
    with new_cluster(version, [True, False, False, False]) as cluster:

        def device_of(name):
            return pods.device_of(cluster, name, cdi=platform.cdi)

        platform(cluster).install()
        install(cluster, released, kept, *dropped)
        installing.apply_policy(cluster, "PartitionPolicy", "default")
        sharing = {"devices": {"gpus": [SHARED]}, "resourceName": SHARE, "replicas": 3}
        installing.apply_policy(cluster, "SharingPolicy", "thirds", **sharing)
        installing.await_policies(cluster)
        # The driver tells of an XID once, so the next agent can only know it from what was stored.
        cluster.driver.raise_xid(FAULTY, 79)
        wait_for("the fault", lambda: agent_state(cluster)["faults"])
        wait_for("one whole GPU on offer", lambda: pods.on_offer(cluster).get(pods.WHOLE) == 1)
        for name, request in REQUESTS.items():
            pods.create(cluster, name, *request)
        held = {name: device_of(name) for name in REQUESTS}
        assert [device.gpu for device in held.values()] == [CARVED, WHOLE, SHARED, SHARED]
        wait_for("the plan to be done", lambda: settled(cluster))
        before = stored(cluster)
        # The release writes this field but never sets it, and later agents leave it out.
        assert {it.pop("shared") for it in before["agent"]["allocations"].values()} == {False}
        running, changes = pods.containers(cluster), cluster.driver.changes()
        (bundle,) = bundles(cluster)
        assert cluster.new_refusals() == []

        install(cluster, working_tree, kept)

        # The API server applies the released policy, which allows one entry, for a second longer.
        # So the released replicas are refused as they give the second entry its bundle, and retry.
        wait_for("the bundle in both entries", lambda: bundles(cluster) == [bundle, bundle])
        assert all(it.endswith(ONE_ENTRY) for it in cluster.new_refusals())
        ours = installing.our_pods(cluster)
        tags = {it["image"].rpartition(":")[2] for pod in ours for it in pod["spec"]["containers"]}
        assert tags == {working_tree.tag}
        # Only the new agent can admit this pod, so it has taken over once the pod runs.
        pods.create(cluster, "last-share", SHARE)
        assert device_of("last-share").gpu == SHARED
        cluster.kubectl("delete pod last-share")
        with suppress(AssertionError):  # The assertion below shows what differs.
            wait_for("its share", lambda: but_for_additions(stored(cluster), before) == before, 60)
        assert but_for_additions(stored(cluster), before) == before
        assert not cluster.node.path("/var/lib/reslice/state.unreadable").exists()
        assert (pods.containers(cluster), cluster.driver.changes()) == (running, changes)
        assert {name: device_of(name) for name in REQUESTS} == held
        assert pods.on_offer(cluster) == {"nvidia.com/mig-4g.40gb": 1, pods.WHOLE: 1, SHARE: 3}

        pods.create(cluster, "new-slice", "nvidia.com/mig-3g.40gb")

        assert device_of("new-slice").profile == "3g.40gb"
        assert device_of("slice") == held["slice"]
        assert (cluster.new_refusals(), cluster.new_restarts()) == ([], [])
