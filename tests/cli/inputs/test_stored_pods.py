"""The short way for pods that are saved as the API server stores them changes no result."""

import io
import json
from functools import partial

import pytest

from benchmarks.shapes import Cluster
from reslice.cli.errors import InputError
from reslice.cli.inputs import parsers
from reslice.cli.inputs.files import objects_in
from reslice.cli.inputs.inventory import Inventory
from tests.cli.inputs.test_files import RICH, STAMP, places


def read(objects, short, **style):
    """What is read, or the complaint, and how many objects went the long way."""
    text = io.StringIO(json.dumps({"apiVersion": "v1", "items": objects, "kind": "List"}, **style))
    inventory, long_way = Inventory(), 0
    take = partial(inventory.add_stored_pod, source="file") if short else None
    try:
        for raw in objects_in(text, take):
            inventory.add(raw, "file")
            long_way += 1
    except InputError as error:
        return str(error), long_way
    values = {kind: list(found.items()) for kind, found in inventory.values.items()}
    return (values, inventory.class_names, inventory.newest_time()), long_way


@pytest.mark.parametrize("style", [{}, {"indent": 4}, {"separators": (",", ":")}], ids=str)
@pytest.mark.parametrize("batch", [20_000, 1 << 18])
def test_a_cluster_is_the_same_either_way(monkeypatch, style, batch):
    monkeypatch.setattr(parsers, "_BATCH", batch * (4 if "indent" in style else 1))
    cluster = Cluster(3, 1, "gaps").own_requests().as_served().selectors().apps().volumes()
    cluster.running[9]["status"]["conditions"][0]["lastTransitionTime"] = "2030-01-01T00:00:00Z"
    objects = cluster.objects()

    quickly, long_way = read(objects, short=True, **style)

    assert quickly == read(objects, short=False, **style)[0]
    assert long_way < len(objects) / 2


def stored(name, raw):
    raw = json.loads(json.dumps({"apiVersion": "v1"} | raw))
    raw["metadata"] |= {"name": name, "uid": f"uid-{name}", "creationTimestamp": STAMP}
    raw["status"]["startTime"] = STAMP
    return raw


@pytest.mark.parametrize(
    "pod", [raw for raw in RICH if raw["kind"] == "Pod"], ids=["rich", "resized"]
)
def test_an_edit_is_refused_or_read_the_same_either_way(pod):
    objects = [stored(name, pod) for name in "abc"]
    unedited, long_way = read(objects, short=True)
    assert long_way == 2

    for parent, key in list(places(objects[1])):
        right = parent[key]
        for parent[key] in (None, True, 7, "", "x y", "a", "uid-a", [["x"]], {"x": {}}):
            slowly, quickly = read(objects, short=False)[0], read(objects, short=True)[0]
            # The short way may overlook a flaw, but only in a field that changes nothing.
            is_overlooked = isinstance(slowly, str) and quickly == unedited
            assert quickly == slowly or is_overlooked, (key, parent[key])
        parent[key] = right


def test_a_negative_request_is_refused_the_short_way_too():
    objects = [stored(name, RICH[1]) for name in "abc"]
    objects[1]["spec"]["containers"][0]["resources"]["limits"] = {"nvidia.com/gpu": "-1"}

    assert "nvidia.com/gpu should be a quantity" in read(objects, short=True)[0]


def test_a_separator_inside_an_object_does_not_split_it(monkeypatch):
    owners = [{"apiVersion": "v1", "kind": "Pod", "name": 'x}, {"apiVersion"'}] * 3
    objects = [stored(f"p{number}", RICH[1]) for number in range(20)]
    for raw in objects:
        raw["metadata"]["ownerReferences"] = owners
    expected, _ = read(objects, short=False)
    assert len(expected[0]["Pod"]) == 20

    for batch in range(1000, 4000, 97):
        monkeypatch.setattr(parsers, "_BATCH", batch)
        assert read(objects, short=True)[0] == expected
