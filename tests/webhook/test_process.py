"""The handler's guards, the release loop, and the flags."""

import asyncio
import contextlib
import logging
from types import SimpleNamespace
from unittest.mock import AsyncMock

import kopf
import pytest

from reslice.kube.api import ApiError
from reslice.model.names import GATE
from reslice.webhook.process import Options, Webhook
from reslice.webhook.release import release
from tests.cli.saved import complaint
from tests.support.admitting import MEMORY, catalogue, new_pod
from tests.support.builders import node, policy


def test_a_fault_admits_the_pod_unchanged(monkeypatch, caplog):
    host = SimpleNamespace(api=None)
    webhook, patch = Webhook(host, None, Options("", None, None, 1, 1, (), 1)), kopf.Patch()
    monkeypatch.setattr(webhook, "_admitted", lambda *_: 1 / 0)

    asyncio.run(webhook._review(kopf.Body(new_pod({MEMORY: "1Gi"})), patch, []))

    assert not patch
    assert "Admitting pod team/job unchanged" in caplog.text


@pytest.mark.parametrize(
    ("limits", "is_dry_run", "reasons", "words"),
    [
        ({MEMORY: "8Gi"}, False, ["Admitted"], "c0 gets 1 nvidia.com/mig-1g.10gb; gated"),
        ({MEMORY: "8Gi"}, True, [], ""),
        ({MEMORY: "8Ti"}, False, ["Refused"], "Refused pod team/job"),
        ({"nvidia.com/gpu": 1}, False, [], ""),
    ],
    ids=["sized", "dry run", "refused", "unchanged"],
)
def test_each_decision_is_one_line(monkeypatch, caplog, limits, is_dry_run, reasons, words):
    webhook = Webhook(SimpleNamespace(api=None), None, Options("", None, None, 1, 300, (), 1))
    cluster = catalogue(policy(), node("a", ""))
    monkeypatch.setattr(webhook._cluster, "catalogue", AsyncMock(return_value=cluster))
    review = webhook._review(kopf.Body(new_pod(limits)), kopf.Patch(), [], dryrun=is_dry_run)

    with caplog.at_level(logging.INFO, "reslice"), contextlib.suppress(kopf.AdmissionError):
        asyncio.run(review)

    assert [(r.pod, r.reason) for r in caplog.records] == [("team/job", r) for r in reasons]
    assert words in caplog.text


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


@pytest.mark.parametrize(
    ("arguments", "saying"),
    [
        (["webhook"], "--address"),
        (["webhook", "--address=9443"], "HOST:PORT"),
        (["webhook", "--address=127.0.0.1:0"], "HOST:PORT"),
        (["webhook", "--address=127.0.0.1:1", "--stale-after=300"], "--stale-after"),
        (["webhook", "--address=127.0.0.1:1", "--assume-model=A30,H1000"], "'H1000'"),
        (["release", "-n", ""], "namespace"),
        (["release"], "cannot find a cluster"),
    ],
)
def test_a_mistaken_flag_is_named(arguments, saying):
    assert saying in complaint(*arguments)
