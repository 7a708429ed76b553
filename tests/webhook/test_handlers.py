"""The admission handler's guard and its log."""

import asyncio
import contextlib
import logging
from types import SimpleNamespace
from unittest.mock import AsyncMock

import kopf
import pytest

from reslice.webhook.handlers import Options, Process, review_pod
from tests.support.admitting import MEMORY, catalogue, new_pod
from tests.support.builders import node, policy


def test_a_fault_admits_the_pod_unchanged(monkeypatch, caplog):
    host = SimpleNamespace(api=None)
    webhook, patch = Process(host, None, Options("", None, None, 1, 1, (), 1)), kopf.Patch()
    monkeypatch.setattr(webhook.cluster, "catalogue", lambda: 1 / 0)

    asyncio.run(review_pod(webhook, kopf.Body(new_pod({MEMORY: "1Gi"})), patch, []))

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
    webhook = Process(SimpleNamespace(api=None), None, Options("", None, None, 1, 300, (), 1))
    cluster = catalogue(policy(), node("a", ""))
    monkeypatch.setattr(webhook.cluster, "catalogue", AsyncMock(return_value=cluster))
    review = review_pod(webhook, kopf.Body(new_pod(limits)), kopf.Patch(), [], dryrun=is_dry_run)

    with caplog.at_level(logging.INFO, "reslice"), contextlib.suppress(kopf.AdmissionError):
        asyncio.run(review)

    assert [(r.pod, r.reason) for r in caplog.records] == [("team/job", r) for r in reasons]
    assert words in caplog.text
