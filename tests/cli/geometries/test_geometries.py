import pytest
import yaml

from reslice.model.data import data_folder
from reslice.model.families import families
from reslice.model.tables import parse_table
from tests.cli.saved import complaint, configmap, run, save

TABLE = "- models: [A30, A31]\n  allowedGeometries:\n    - {1g.6gb: 4}\n    - {2g.12gb: 3}\n"


def test_every_family_is_listed_and_can_be_shown():
    listing = run("geometries").stdout

    for family in families():
        assert family.family in listing
        assert family.models[0] in run("geometries", family.family).stdout


@pytest.mark.parametrize("name", ["A30", "nvidia a30", "NVIDIA-A30-MIG-1g.6gb-SHARED"])
def test_a_model_shows_its_profiles_placements_and_layouts(name):
    lines = [line.replace("│", " ").split() for line in run("geometries", name).stdout.splitlines()]

    assert ["nvidia.com/mig-2g.12gb", "2", "2", "11968", "0,", "2"] in lines
    assert ["1g.6gb"] * 4 in lines
    assert ["2g.12gb", "1g.6gb", "1g.6gb"] in [sorted(line, reverse=True) for line in lines]


def test_a_name_that_is_not_one_family_is_bad_input():
    assert "could be A100-40GB or A100-80GB" in complaint("geometries", "a100")
    assert "no known model" in complaint("geometries", "Tesla-T4")


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_table_is_valid_despite_what_would_be_skipped(tmp_path, wrapped):
    path = tmp_path / "table.yaml"
    path.write_text(yaml.safe_dump(configmap(TABLE)) if wrapped else TABLE, "utf-16")

    done = run("geometries", "-f", path)

    assert done.exit_code == 0
    assert "valid, with 2 warnings" in done.stdout
    assert "key table.yaml, line 4: skipped {2g.12gb: 3}" in done.stdout
    assert "'A31' matches no" in done.stdout


def test_a_broken_table_is_refused_with_key_line_and_cause(tmp_path):
    path = save(tmp_path, configmap(TABLE.replace("4}", "four}")))

    assert "key table.yaml, line 3: the count of 1g.6gb" in complaint("geometries", "-f", path)


def test_the_printed_configmap_is_the_complete_table_and_validates(tmp_path):
    path = tmp_path / "configmap.yaml"
    path.write_text(run("geometries", "A30", "--configmap").stdout)

    printed = yaml.safe_load(path.read_text())
    shipped = (data_folder("geometries") / "allowed/a30.yaml").read_text()
    assert printed["metadata"] == {"name": "reslice-geometries", "namespace": "reslice-system"}
    assert shipped.endswith(printed["data"]["a30.yaml"])
    assert "The table is valid. It restricts 1 GPU model." in run("geometries", "-f", path).stdout


def test_a_table_is_wrapped_unchanged_with_warnings_kept_out_of_the_yaml(tmp_path):
    path = tmp_path / "my table.yaml"
    path.write_text(TABLE)

    done = run("geometries", "-f", path, "--configmap")

    data = yaml.safe_load(done.stdout)["data"]
    assert data == {"my-table.yaml": TABLE}
    assert parse_table(data).for_model("A30")
    assert "skipped" in done.stderr
