"""A second kube-scheduler, and one like Volcano that is played by posts to pods/binding."""

import os
import signal
from contextlib import ExitStack

import pytest

from reslice.sandbox.client import ApiError
from reslice.sandbox.processes import wait_until
from tests.support import storage
from tests.support.stage import stage_on
from tests.support.track import SLICE, Track

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def shared_track(plane, planner):
    with stage_on(plane) as stage:
        yield Track(stage, real=True, tick=10)


@pytest.fixture
def track(shared_track):
    shared_track.reset()
    yield shared_track
    shared_track.stage.check_promises()


def bind(track, pod):
    """Returns False if the admission policy refuses."""
    binding = {"metadata": {"name": pod}, "target": {"kind": "Node", "name": track.node.name}}
    try:
        track.client.post(f"{track.stage.pods_path}/{pod}/binding", binding)
    except ApiError as error:
        if "reslice-late-binds" not in error.message:
            raise
        return False
    return True


def test_a_pod_whose_volume_a_second_scheduler_waits_for_keeps_its_slice(track):
    client, name = track.client, track.stage.namespace
    claim_path = f"/api/v1/namespaces/{name}/persistentvolumeclaims/{name}"
    with ExitStack() as stack:
        stack.enter_context(track.stage.plane.start_scheduler("second"))
        late = storage.storage_class(name, "WaitForFirstConsumer")
        for path, body in (
            ("/apis/storage.k8s.io/v1/storageclasses", late),
            ("/api/v1/persistentvolumes", storage.volume(name)),
            (
                claim_path.rpartition("/")[0],
                storage.claim(name, None, of_class=name, namespace=name),
            ),
        ):
            client.post(path, body)
            stack.callback(client.delete, f"{path}/{name}")
            stack.callback(client.patch, f"{path}/{name}", {"metadata": {"finalizers": None}})
        pod = track.submit(schedulerName="second", **storage.mounting(name))
        wait_until(
            lambda: "selected-node" in str(client.get(claim_path)["metadata"]), "a node's choice"
        )

        track.withdraw()
        track.node.await_complaint("status-error-0", "second has promised them to a pod")
        bound = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
        client.patch(claim_path, {"metadata": bound, "spec": {"volumeName": name}})

        track.stage.await_running(pod)
        assert track.node.devices(pod) == [track.node.machine.instances(0)[SLICE]]


def test_a_bind_to_a_slice_that_has_gone_is_refused_until_there_is_another(track):
    pod = track.submit(schedulerName="volcano")
    track.withdraw()
    wait_until(track.is_withdrawn, "the slice to go")
    track.stage.submit(plain := track.name("plain"), schedulerName="volcano")

    assert (bind(track, pod), bind(track, plain)) == (False, True)

    track.order(SLICE)
    wait_until(lambda: bind(track, pod), "the bind to be admitted")
    track.stage.await_running(pod)
    assert track.node.annotation("refused-binds") is None


def test_a_placeholder_gives_way_to_a_pod_that_is_bound_behind_it(track):
    agent = os.getpgid(track.node.agent.pid)
    with ExitStack() as frozen:
        with track.stage.plane.scheduler.stalled():
            track.withdraw()
            wait_until(track.placeholders, "a placeholder")
            os.killpg(agent, signal.SIGSTOP)
            frozen.callback(os.killpg, agent, signal.SIGCONT)
        wait_until(lambda: "nodeName" in track.placeholders()[0]["spec"], "its bind")
        pod = track.submit(schedulerName="volcano")
        assert bind(track, pod)

    track.stage.await_running(pod)

    log = track.stage.plane.root / f"agent-{track.node.name}.log"
    assert "another scheduler has bound a pod for them" in log.read_text()
