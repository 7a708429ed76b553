"""Derived files match their sources."""

from collections import Counter

import pytest

from reslice.model.families import families
from reslice.model.tables import parse_table
from reslice.planner.policy_status import geometry_condition
from tests.planning import oracle
from tests.support.builders import World, node
from tools import ROOT
from tools.generate import derived_files


@pytest.fixture(scope="module")
def derived():
    return derived_files()


def test_no_derived_file_is_stale(derived):
    stale = [path for path in derived if not path.exists() or path.read_text() != derived[path]]
    assert stale == [], "run `make generate`"


def test_no_derived_file_has_lost_its_source(derived):
    patterns = (
        "crds/*.yaml",
        "docs/fields.md",
        "docs/flags.md",
        "geometries/allowed/*.yaml",
        "manifests/base/crds.yaml",
        "manifests/chart/files/**/*.*",
        "manifests/dra/*agent.yaml",
        "manifests/dra/classes.yaml",
        "operator/**/*_pb2*.py",
        "operator/**/*_pb2.pyi",
    )
    assert {path for pattern in patterns for path in ROOT.glob(pattern)} == derived.keys()


@pytest.mark.parametrize("family", [f for f in families() if f.profiles], ids=lambda f: f.family)
def test_a_derived_table_allows_all_that_can_be_built_and_nothing_is_skipped(family):
    path = ROOT / f"geometries/allowed/{family.family.lower()}.yaml"
    table = parse_table({path.name: path.read_bytes()})
    world = World(*(node(f"n{i}", "", model=m) for i, m in enumerate(family.models)), table=table)
    assert geometry_condition(world.snapshot(), None).reason == "GeometryLoaded"
    layouts = oracle.every_layout(family.models[0])
    for profiles in {tuple(sorted(profile for profile, _ in layout)) for layout in layouts}:
        for model in family.models:
            assert any(geometry.covers(Counter(profiles)) for geometry in table.for_model(model))
