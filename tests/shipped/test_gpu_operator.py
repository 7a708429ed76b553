"""The default install, with no setting, on a node whose driver and toolkit come and go.

The tests share one cluster, and run in order: the first needs a node without a driver.
"""

import pytest

from tests.shipped import installing, pods
from tests.shipped.cluster import NEWEST
from tests.shipped.commands import wait_for
from tests.shipped.installing import OURS
from tests.shipped.platforms import GpuOperator


@pytest.fixture(scope="module")
def cluster(new_cluster, working_tree):
    with new_cluster(NEWEST, [True, False]) as cluster:
        GpuOperator(cluster).adopt_node()
        installing.with_kustomize(cluster, working_tree)
        installing.apply_policy(cluster, "PartitionPolicy", "default")
        yield cluster


@pytest.fixture
def operator(cluster):
    """Afterwards, reslice was refused nothing, and nothing has restarted."""
    yield GpuOperator(cluster)
    pods.delete_all(cluster)
    assert (cluster.new_refusals(), cluster.new_restarts()) == ([], [])


def error_of_node(cluster):
    return installing.node_annotations(cluster).get("reslice.dev/status-error", "")


def phases(cluster):
    return {pod["metadata"]["name"]: pod["status"]["phase"] for pod in cluster.get("pods")}


def agents(cluster):
    """Return the status of each agent's container, by its pod's name."""
    found = installing.our_pods(cluster, "agent")
    return {
        pod["metadata"]["name"]: status
        for pod in found
        for status in pod["status"].get("containerStatuses", ())
    }


def failed_probes(cluster, pod):
    selector = f"involvedObject.name={pod},reason=Unhealthy"
    return sum(
        event["count"] for event in cluster.get(f"{OURS} events --field-selector={selector}")
    )


def test_pods_wait_for_the_driver_and_then_for_the_toolkit(cluster, operator):
    pods.create(cluster, "slice", pods.SMALL)
    pods.create(cluster, "whole", pods.WHOLE)
    wait_for("word of the driver", lambda: "libnvidia-ml" in error_of_node(cluster))

    operator.start_driver()

    wait_for("word of the toolkit", lambda: "toolkit" in error_of_node(cluster))
    assert pods.on_offer(cluster) == {}
    assert phases(cluster) == {"slice": "Pending", "whole": "Pending"}

    operator.start_toolkit()

    assert pods.device_of(cluster, "slice", cdi=True).profile == "1g.10gb"
    assert pods.device_of(cluster, "whole", cdi=True).gpu == 1


def test_no_pod_fails_while_the_drivers_root_is_unmounted(cluster, operator):
    operator.install()
    pods.create(cluster, "leaves-a-slice", pods.SMALL)
    pods.device_of(cluster, "leaves-a-slice", cdi=True)
    pods.delete_all(cluster)
    assert pods.SMALL in pods.on_offer(cluster)

    operator.unmount_driver_root()
    pods.deploy(cluster, "at-once", pods.SMALL, replicas=2)  # Its first pod finds the old offer.

    wait_for("an empty offer", lambda: error_of_node(cluster) and not pods.on_offer(cluster))
    pods.deploy(cluster, "later", pods.WHOLE, replicas=1)
    wait_for("three pods", lambda: len(phases(cluster)) >= 3)
    waiting = phases(cluster)
    assert list(waiting.values()) == ["Pending"] * 3

    operator.mount_driver_root()

    assert len({pods.device_of(cluster, name, cdi=True) for name in waiting}) == 3
    assert phases(cluster) == dict.fromkeys(waiting, "Running")


def test_a_halted_rollout_stays_halted_when_the_good_agent_is_killed(cluster, operator):
    operator.install()
    pods.create(cluster, "stays", pods.SMALL)
    held = pods.device_of(cluster, "stays", cdi=True)
    ((good, status),) = agents(cluster).items()
    cluster.kubectl(f"{OURS} set env daemonset/reslice-agent RESLICE_DRIVER_ROOT=/nowhere")
    (broken,) = wait_for("a second agent", lambda: agents(cluster).keys() - {good})
    wait_for("it to give up", lambda: "/nowhere" in cluster.kubectl(f"{OURS} logs {broken}"))

    container = status["containerID"].removeprefix("containerd://")
    cluster.node.run("ctr", "--namespace=k8s.io", "tasks", "kill", "--signal=KILL", container)

    # A DaemonSet deletes an old pod that is not ready, whatever state the new one is in.
    wait_for("the good pod to go", lambda: good not in agents(cluster))
    wait_for("word of the cause", lambda: "/nowhere" in error_of_node(cluster))
    probes = failed_probes(cluster, broken)
    wait_for("more failed probes", lambda: failed_probes(cluster, broken) >= probes + 3, 60)
    assert not agents(cluster)[broken]["ready"]
    assert cluster.new_restarts() in ([], ["agent"])  # The kubelet races with that deletion.

    cluster.kubectl(f"{OURS} rollout undo daemonset/reslice-agent")

    pods.create(cluster, "needs-a-carve", "nvidia.com/mig-3g.40gb")
    assert pods.device_of(cluster, "needs-a-carve", cdi=True).profile == "3g.40gb"
    assert pods.device_of(cluster, "stays", cdi=True) == held
