"""Namespaces, claims and volumes, as read from the API's JSON."""

import pytest

from reslice.model.storage import parse_claim, parse_namespace, parse_volume

COMPLETED = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
OLD_CLASS = {"annotations": {"volume.beta.kubernetes.io/storage-class": "fast"}}


@pytest.mark.parametrize(
    ("metadata", "spec", "phase", "problem"),
    [
        (COMPLETED, {"volumeName": "v"}, "Bound", None),
        (COMPLETED, {"volumeName": "v"}, "Pending", None),
        (COMPLETED, {"volumeName": "v"}, "Lost", "has lost its volume"),
        ({"deletionTimestamp": "2027-01-01T00:00:00Z"}, {}, "Bound", "is being deleted"),
        ({}, {}, "Pending", "is not bound"),
        ({}, {"volumeName": "v", "storageClassName": "fast"}, "Pending", "is not bound"),
        ({}, {"storageClassName": "fast"}, "Pending", None),
        (OLD_CLASS, {}, "Pending", None),
        ({}, {}, None, None),
    ],
)
def test_a_claim_has_a_problem_only_if_that_is_certain(metadata, spec, phase, problem):
    raw = {"metadata": {"name": "c", **metadata}, "spec": spec, "status": {"phase": phase}}
    assert parse_claim(raw).problem == problem


@pytest.mark.parametrize("parse", [parse_claim, parse_namespace, parse_volume])
def test_a_change_that_no_filter_reads_leaves_an_object_equal(parse):
    changed = {"name": "x", "resourceVersion": "2", "annotations": {"note": "new"}}
    assert parse({"metadata": changed}) == parse({"metadata": {"name": "x"}})
    assert parse({"metadata": changed}) != parse({"metadata": {"name": "y"}})
