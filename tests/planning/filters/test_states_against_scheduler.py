"""Claims and resizes in each of their states, judged by our filters and by the real scheduler."""

import itertools
from contextlib import ExitStack

import pytest

from reslice.model.storage import parse_storage_class
from reslice.sandbox.client import pod_path
from reslice.sandbox.processes import wait_until
from tests.planning.filters.court import court
from tests.planning.filters.helpers import filters_for
from tests.planning.filters.scenes import HOST, SLICE
from tests.support.resizing import RESIZES
from tests.support.storage import ONE_POD, SIZE, claim, mounting, storage_class, volume

pytestmark = pytest.mark.cluster

NAMESPACE = "filters-a"
CLASSES = "/apis/storage.k8s.io/v1/storageclasses"
CLAIMS = f"/api/v1/namespaces/{NAMESPACE}/persistentvolumeclaims"
PASSES = "cannot allocate all claims"
"""The scheduler's last filter, which every probe fails. See `court.py`."""
UNBOUND = "unbound immediate PersistentVolumeClaims"
TEMPLATE = {"spec": {"accessModes": [ONE_POD], "resources": {"requests": SIZE}}}
MILLICORES = 10_000

_numbers = itertools.count()


class Case:
    """One node. A probe waits behind a gate until all else is in place."""

    def __init__(self, judge, stack):
        self.judge, self.client, self._stack = judge, judge.client, stack
        self.name = f"states-{next(_numbers)}"
        room = {"cpu": f"{MILLICORES}m", "pods": "9", SLICE: "9"}
        status = {"allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
        metadata = {"name": self.name, "labels": {HOST: self.name}}
        self.create("/api/v1/nodes", {"metadata": metadata, "status": status})
        self.client.patch(f"/api/v1/nodes/{self.name}", {"spec": {"taints": None}})
        pods = f"/api/v1/namespaces/{NAMESPACE}/pods"
        stack.callback(self.client.delete, pods, gracePeriodSeconds=0)

    def create(self, collection, body):
        return self.judge.create(self._stack, collection, body)

    def claim(self, name, volume_name=None, **options):
        return self.create(CLAIMS, claim(name, volume_name, namespace=NAMESPACE, **options))

    def bound_claim(self, name, **options):
        self.create("/api/v1/persistentvolumes", volume(self.name))
        return self.claim(name, self.name, **options)

    def pod(self, name, millicores=0, **spec):
        resources = {"limits": {SLICE: "1"}, "requests": {"cpu": f"{millicores}m"}}
        container = {"name": "main", "image": "none", "resources": resources}
        spec = {"containers": [container], "nodeSelector": {HOST: self.name}, **spec}
        metadata = {"namespace": NAMESPACE, "name": f"{self.name}-{name}"}
        return self.judge.add({"metadata": metadata, "spec": spec})

    def probe(self, name="probe", **spec):
        devices = [{"name": "none", "resourceClaimName": "none"}]
        return self.pod(name, resourceClaims=devices, schedulingGates=[{"name": "a.io/b"}], **spec)

    def is_allowed(self, probe):
        cluster = self.judge.read()
        classes = list(map(parse_storage_class, self.client.get(CLASSES)["items"]))
        nodes = [node for node in cluster["nodes"] if node.name == self.name]
        (pod,) = (pod for pod in cluster["pods"] if pod.uid == probe["metadata"]["uid"])
        return bool(filters_for(nodes, storage_classes=classes, **cluster).allowed(pod))

    def agree(self, probe, words):
        """The scheduler says these words, and our filters pass the node only if it does."""
        path = pod_path(probe)
        self.client.patch(path, {"spec": {"schedulingGates": None}})
        wait_until(lambda: words in str(self.client.get(path)["status"]), f"the words {words!r}")
        assert self.is_allowed(probe) == (words == PASSES)

    def hear(self, words, **spec):
        """With new probes, since one that has passed on a stale cache is not tried again."""

        def has_said():
            probe = self.probe(f"probe-{next(_numbers)}", **spec)
            path = pod_path(probe)
            self.client.patch(path, {"spec": {"schedulingGates": None}})
            wait_until(lambda: "Unschedulable" in str(self.client.get(path)["status"]), "a verdict")
            verdict = str(self.client.get(path)["status"]), self.is_allowed(probe)
            self.client.delete(path)
            return words in verdict[0] and verdict

        _, is_allowed = wait_until(has_said, f"the words {words!r}")
        assert is_allowed == (words == PASSES)


@pytest.fixture
def case(plane):
    with court(plane) as judge, ExitStack() as stack:
        yield Case(judge, stack)


def test_a_claim_from_missing_to_lost(case):
    data = mounting("data")
    case.hear('persistentvolumeclaim "data" not found', **data)
    path = case.claim("data", case.name)
    case.hear(f'persistentvolume "{case.name}" not found', **data)
    case.create("/api/v1/persistentvolumes", volume(case.name))
    case.hear(PASSES, **data)
    case.client.delete(path)
    case.hear("is being deleted", **data)
    case.client.patch(f"{path}/status", {"status": {"phase": "Lost"}})
    case.hear("bound to non-existent persistentvolume", **data)


def test_an_unbound_claim_passes_only_if_its_class_waits_for_the_pod(case):
    case.create(CLASSES, storage_class("states-now", "Immediate"))
    case.create(CLASSES, storage_class("states-late", "WaitForFirstConsumer"))
    for name, words in {"late": PASSES, "now": UNBOUND, "gone": UNBOUND, "none": UNBOUND}.items():
        case.claim(name, of_class=None if name == "none" else f"states-{name}")
        case.hear(words, **mounting(name))


@pytest.mark.parametrize(("is_own", "words"), [(True, PASSES), (False, "was not created for pod")])
def test_an_ephemeral_volume_needs_a_claim_made_for_its_pod(case, is_own, words):
    probe = case.probe(volumes=[{"name": "v", "ephemeral": {"volumeClaimTemplate": TEMPLATE}}])
    case.agree(probe, "waiting for ephemeral volume controller")
    owner = probe["metadata"]["uid"] if is_own else "another"
    case.bound_claim(f"{probe['metadata']['name']}-v", owner=owner)
    case.agree(probe, words)


def test_an_exclusive_claim_is_held_until_its_pod_has_ended(case):
    data = mounting("data")
    case.bound_claim("data", mode=ONE_POD)
    case.hear(PASSES, **data)
    holder = pod_path(case.pod("holder", nodeName=case.name, **data))
    case.hear(ONE_POD, **data)
    case.client.delete(holder, gracePeriodSeconds=3600)
    case.hear(ONE_POD, **data)
    case.client.patch(f"{holder}/status", {"status": {"phase": "Succeeded"}})
    case.hear(PASSES, **data)


def test_the_scheduler_preempts_the_holder_where_a_higher_priority_has_its_slice(case):
    data = mounting("data")
    case.bound_claim("data", mode=ONE_POD)
    holder = pod_path(case.pod("holder", nodeName=case.name, **data))
    case.hear(ONE_POD, **data)
    high = {"metadata": {"name": case.name}, "value": 10}
    case.create("/apis/scheduling.k8s.io/v1/priorityclasses", high)

    urgent = case.pod("urgent", priorityClassName=case.name, **data)

    assert case.is_allowed(urgent)
    wait_until(lambda: "deletionTimestamp" in case.client.get(holder)["metadata"], "a preemption")


def test_a_resized_pod_leaves_the_same_room_to_the_millicore(case):
    for number, ((spec, status), counted) in enumerate(RESIZES.values()):
        path = pod_path(case.pod(f"resized-{number}", nodeName=case.name, **spec))
        case.client.patch(f"{path}/status", {"status": status})
        # In this order: any probe passes until the scheduler has seen the resized pod.
        case.hear("Insufficient cpu", millicores=MILLICORES - counted + 1)
        case.hear(PASSES, millicores=MILLICORES - counted)
        case.client.delete(path, gracePeriodSeconds=0)
