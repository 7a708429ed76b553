"""Removing the gate when no planner does."""

import asyncio

import pytest

from reslice.kube.api import ApiError
from reslice.model.names import GATE
from reslice.webhook.release import release
from tests.support.admitting import new_pod


class ChangingPod:
    """An API server whose one pod has changed since it was listed."""

    def __init__(self, *gates):
        self.pod = self.at("2", *gates)

    @staticmethod
    def at(version, *gates):
        gates = [{"name": name} for name in gates]
        return new_pod(schedulingGates=gates) | {
            "metadata": {"namespace": "team", "name": "job", "resourceVersion": version}
        }

    async def pages(self, path, **query):
        yield {"items": [self.pod]}

    async def patch(self, path, body):
        if body["metadata"]["resourceVersion"] != "2":
            raise ApiError(409, "the object has been modified")
        self.pod["spec"] |= body["spec"]


@pytest.mark.parametrize(("now", "is_released"), [([GATE, "b"], True), (["b"], False)])
def test_a_pod_that_changed_meanwhile_is_read_again(now, is_released):
    api = ChangingPod(*now)

    assert asyncio.run(release(api, api.at("1", "a", GATE, "b"))) == is_released
    assert api.pod["spec"]["schedulingGates"] == [{"name": "b"}]
