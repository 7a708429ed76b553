"""The ways in which a pod can be on its way to a slice that is being withdrawn.

Each is one trial for `Track.run`. The sleeps are seeded offsets: no outcome is ever slept for.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps

from reslice.agent.deviceplugin.placeholder import placeholder_selector
from reslice.agent.deviceplugin.withdrawal import BINDING_SECONDS
from reslice.sandbox.kubelet.nodestatus import new_node
from reslice.sandbox.observer import slice_pod
from reslice.sandbox.processes import wait_until
from tests.support.stage import OUR_PODS, PASS_BEGINS
from tests.support.track import PROFILE, SLICE

CROWD = 300  # The scheduler sends 100 binds at once, and then 50 a second.
HOLDER_SECONDS = 1
PLACEHOLDER_LIFE = 4, 8  # By then it would be gone, if nothing kept it.
NOTICING_SECONDS = 1  # The real kubelet looks at its containers this often.

_SCHEDULER = threading.Lock()


def _owning_the_scheduler(race):
    """Races run side by side, and one must not end another's stall."""

    @wraps(race)
    def in_turn(track, dice):
        with _SCHEDULER:
            return race(track, dice)

    return in_turn


def _staggered(first, second, seconds):
    """If `seconds` is negative, the second goes first."""
    early, late = (first, second) if seconds >= 0 else (second, first)
    early()
    time.sleep(abs(seconds))
    late()


def arrival(track, dice):
    """The pod is created during the withdrawal, while the kubelet keeps writing its counts."""
    track.withdraw()
    time.sleep(dice.uniform(0, 0.4) * dice.random())  # Most often early, where it is close.
    return track.submit()


def _withdraw_during_stall(track, dice):
    time.sleep(dice.uniform(0, 0.01))  # The scheduler stops before, in or after the pod's cycle.
    with track.stage.plane.scheduler.stalled():
        track.withdraw()
        track.await_withdrawal_begun()
        time.sleep(dice.uniform(0, 0.5))


@_owning_the_scheduler
def stall_with_new_pod(track, dice):
    with track.stage.plane.scheduler.stalled():
        pod = track.submit()
    _withdraw_during_stall(track, dice)
    return pod


@_owning_the_scheduler
def stall_with_retried_pod(track, dice):
    pod, welcome = track.submit_refused()
    with track.stage.plane.scheduler.stalled():
        welcome()
    _withdraw_during_stall(track, dice)
    return pod


@_owning_the_scheduler
def stall_after_placeholder(track, dice):
    """The scheduler wakes to the lower count and a new pod at once, long after the destroy."""
    track.withdraw()
    ours = placeholder_selector(track.node.name)
    events = track.client.watch(OUR_PODS, labelSelector=ours, timeoutSeconds=60)
    next(event for event in events if event["object"]["spec"].get("nodeName"))
    with track.stage.plane.scheduler.stalled():
        events.close()
        track.node.await_annotation("status-gpu-0", "")
        time.sleep(dice.uniform(*PLACEHOLDER_LIFE))
        return track.submit()


@_owning_the_scheduler
def queued_bind(track, dice):
    """Nothing in the API shows that a pod which was refused before has now been placed."""
    pod, welcome = track.submit_refused()
    elsewhere = new_node(track.name("elsewhere"), boot_id="")
    elsewhere["status"] |= {key: {"pods": str(CROWD)} for key in ("capacity", "allocatable")}
    name = elsewhere["metadata"]["name"]

    def join_crowd(number):
        body = slice_pod(f"{name}-{number}", {})
        body["spec"]["nodeSelector"] = {"kubernetes.io/hostname": name}
        track.client.post(track.stage.pods_path, body)

    def bound(limit):
        there = f"spec.nodeName={name}"
        return len(track.client.get(track.stage.pods_path, fieldSelector=there)["items"]) >= limit

    track.client.post("/api/v1/nodes", elsewhere)
    try:
        with track.stage.plane.scheduler.stalled(), ThreadPoolExecutor(4) as pool:
            list(pool.map(join_crowd, range(CROWD)))
        wait_until(partial(bound, CROWD // 3), "the scheduler to use up its burst")
        _staggered(welcome, track.withdraw, dice.uniform(0, 0.5))
        wait_until(partial(bound, CROWD), "the crowd to be bound")
    finally:
        track.client.delete(f"/api/v1/nodes/{name}")
    return pod


def late_volume(track, dice):
    """The scheduler has chosen the node, but binds only once the pod's volume exists."""
    client, namespace, name = track.client, track.stage.namespace, track.name("volume")
    claims = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims"
    named = {"metadata": {"name": name}}
    late = {"provisioner": "example.com/by-hand", "volumeBindingMode": "WaitForFirstConsumer"}
    client.post("/apis/storage.k8s.io/v1/storageclasses", named | late)
    terms = {"storageClassName": name, "accessModes": ["ReadWriteOnce"]}
    size = {"storage": "1Mi"}
    claim = client.post(claims, named | {"spec": terms | {"resources": {"requests": size}}})
    pod = track.submit(volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": name}}])
    wait_until(lambda: "selected-node" in str(client.get(f"{claims}/{name}")), "a node choice")

    track.withdraw()
    track.await_withdrawal_begun()
    time.sleep(dice.uniform(0, 2))

    owner = {"namespace": namespace, "name": name, "uid": claim["metadata"]["uid"]}
    volume = {"capacity": size, "hostPath": {"path": "/tmp"}, "claimRef": owner}
    client.post("/api/v1/persistentvolumes", named | {"spec": terms | volume})
    completed = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    client.patch(f"{claims}/{name}", {"metadata": completed, "spec": {"volumeName": name}})
    client.patch(f"{claims}/{name}/status", {"status": {"phase": "Bound"}})
    return pod


def _holder_and_heir(track, seconds=3600):
    """A pod that has just started in the slice, and one that waits for it."""
    work = track.stage.container("main", PROFILE, args=["sleep", str(seconds)])
    holder = track.submit("holder", containers=[work])
    track.node.devices(holder)
    return f"{track.stage.pods_path}/{holder}", track.submit()


def _drain_after_end(dice, latest):
    """Seconds, chosen so that the end falls about when the drain begins, or when it is done."""
    return dice.uniform(-0.1, latest) - dice.choice((0, 2 * BINDING_SECONDS))


def holder_finishes(track, dice):
    _, pod = _holder_and_heir(track, HOLDER_SECONDS)
    time.sleep(HOLDER_SECONDS + _drain_after_end(dice, NOTICING_SECONDS))
    track.drain()
    return pod


def holder_is_deleted(track, dice):
    holder, pod = _holder_and_heir(track)
    track.await_refusal(pod)
    _staggered(partial(track.client.delete, holder), track.drain, _drain_after_end(dice, 0.1))
    return pod


def holder_is_force_deleted(track, dice):
    """The slice is free at once, so the window is narrow. The agent is stopped right before it."""
    holder, pod = _holder_and_heir(track)
    track.await_refusal(pod)
    track.node.await_annotation("status-gpu-0", f"{SLICE}=used")
    machine = track.node.machine
    machine.trouble.hold(PASS_BEGINS)
    track.drain()
    wait_until(lambda: machine.trouble.is_held(PASS_BEGINS), "the agent to read its order")
    end = partial(track.client.delete, holder, gracePeriodSeconds=0)
    _staggered(end, machine.trouble.heal, dice.uniform(-0.1, 0.01))
    return pod


def holder_vanishes_at_the_mark(track, dice):
    """It is force-deleted once the count is lowered, about when the agent marks its slice."""
    holder, pod = _holder_and_heir(track)
    track.await_refusal(pod)
    track.drain()
    track.node.await_allocatable({})
    time.sleep(BINDING_SECONDS + dice.uniform(-0.08, 0.08))
    track.client.delete(holder, gracePeriodSeconds=0)
    return pod


DRAINS = holder_finishes, holder_is_deleted, holder_is_force_deleted, holder_vanishes_at_the_mark
"""These run at the usual tick. The fast one undoes nearly every drain before it marks its slice."""
