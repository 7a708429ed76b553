"""What the planner makes of each answer of the Eviction API."""

import asyncio
from contextlib import ExitStack

import pytest

from reslice.kube.api import ApiError, namespaced
from reslice.model.pods import parse_pod
from reslice.planner.evicting import AGAIN_SECONDS, Evictions
from reslice.planning.decisions import Eviction, Victim
from reslice.sandbox import client
from reslice.sandbox.processes import wait_until
from tests.kube.real import connected
from tests.kube.virtual import in_virtual_time
from tests.support.builders import pod

VICTIM = Victim(parse_pod(pod("small", "1g.10gb", nodeName="n1")), (), moved=False)
DUE = Eviction(parse_pod(pod("large", "7g.80gb")), "n1", (), (VICTIM,), due=True)


class Answering:
    """Dry runs pass. The evictions themselves fail with these errors, and then succeed."""

    def __init__(self, *errors):
        self._errors, self.counted = list(errors), []
        self.evicting = Evictions(self, self.counted.append)

    async def create(self, _, body, **query):
        if "dryRun" not in query and self._errors:
            raise self._errors.pop(0)

    async def after(self, seconds):
        """Makes a pass. Returns whether the victim counts as evicted, and whether as protected."""
        await asyncio.sleep(seconds)
        self.evicting.answers()
        for write in self.evicting.writes([DUE], set()).values():
            await write()
        return tuple(VICTIM.pod.uid in answer for answer in self.evicting.answers())


@pytest.mark.parametrize(
    ("error", "is_evicted", "is_protected"),
    [
        (ApiError(404, "it has ended by itself"), True, False),
        (ApiError(0, "timed out"), True, False),
        (ApiError(502, "a proxy lost the connection"), True, False),
        (ApiError(504, "the request may still be carried out"), True, False),
        (ApiError(409, "another pod has its name"), False, False),
        (ApiError(429, "too many requests", retry_after=1), False, False),
        (ApiError(429, "it would violate a budget"), False, True),
        (ApiError(403, "a webhook protects it"), False, True),
        (ApiError(500, "it has two budgets"), False, True),
    ],
    ids=str,
)
@in_virtual_time
async def test_only_a_refusal_protects_a_pod_and_no_error_is_counted(
    error, is_evicted, is_protected
):
    server = Answering(error)
    assert await server.after(0) == (is_evicted, is_protected)
    assert server.counted == []


@in_virtual_time
async def test_an_eviction_that_is_sent_again_for_want_of_an_answer_counts_once():
    server = Answering(ApiError(0, "timed out"))
    await server.after(0)
    await server.after(AGAIN_SECONDS)
    assert server.counted == [VICTIM]


@in_virtual_time
async def test_a_set_rests_for_as_long_as_the_server_asks():
    server = Answering(ApiError(429, "the budget is still being processed", retry_after=10))
    assert [(await server.after(seconds))[0] for seconds in (0, 9, 1)] == [False, False, True]


@pytest.fixture
def guarded(plane):
    """A pod of which admission lets only dry runs of an eviction pass."""
    path, admission = namespaced("default", "pods"), "/apis/admissionregistration.k8s.io/v1"
    rule = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "operations": ["CREATE"],
        "resources": ["pods/eviction"],
        "resourceNames": ["guarded"],
    }
    specs = {
        path: {"schedulerName": "nobody", "containers": [{"name": "c", "image": "none"}]},
        f"{admission}/validatingadmissionpolicies": {
            "matchConstraints": {"resourceRules": [rule]},
            "validations": [{"expression": "request.dryRun"}],
        },
        f"{admission}/validatingadmissionpolicybindings": {
            "policyName": "guarded",
            "validationActions": ["Deny"],
        },
    }

    def is_in_force():
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "guarded"}}
        try:
            plane.client.post(
                f"{path}/guarded/eviction", body | {"deleteOptions": {"dryRun": ["All"]}}
            )
        except client.ApiError as error:
            return "request.dryRun" in str(error)

    with ExitStack() as stack:
        for kind, spec in specs.items():
            plane.client.post(kind, {"metadata": {"name": "guarded"}, "spec": spec})
            stack.callback(plane.client.delete, f"{kind}/guarded")
        wait_until(is_in_force, "admission to take a dry run in the body for the real thing")
        yield parse_pod(plane.client.get(f"{path}/guarded"))


@pytest.mark.cluster
def test_admission_is_told_that_a_dry_run_is_one(plane, guarded):
    async def main():
        async with connected(plane.kubeconfig) as api:
            evicting = Evictions(api, lambda _: None)
            assert await evicting._evict(guarded, dry_run=True)
            with pytest.raises(ApiError, match="dryRun"):
                await evicting._evict(guarded, dry_run=False)

    asyncio.run(main())
