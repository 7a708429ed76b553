"""The manual's links lead somewhere, and its examples work."""

import json
import re
import shutil
from importlib.util import find_spec

import pytest
import typer
import yaml

from reslice.cli.main import app
from reslice.model import names
from reslice.model.pods import parse_pod
from reslice.model.policies import PolicySpec
from reslice.model.sharing import SharingSpec
from reslice.model.tables import parse_table
from tests.cli import saved
from tests.docs.manual import PAGES, ROOT, arguments_in, blocks, commands, pattern_of
from tests.support.builders import pod
from tests.support.claims import with_claims
from tests.support.dra_worlds import DraWorld, dra_node

COMMANDS = typer.main.get_command(app).commands
SPECS = {"PartitionPolicy": PolicySpec, "SharingPolicy": SharingSpec}
POD_ANNOTATIONS = {
    names.DURATION_ANNOTATION,
    names.MEMORY_LIMIT_ANNOTATION,
    names.MOVABLE_ANNOTATION,
}
DOCUMENTS = [(it.place, body) for it in blocks("yaml") for body in yaml.safe_load_all(it.text)]

each_page = pytest.mark.parametrize("page", PAGES.values(), ids=lambda page: page.name)


def each_document(is_wanted):
    chosen = [pytest.param(body, id=place) for place, body in DOCUMENTS if is_wanted(body)]
    assert chosen
    return pytest.mark.parametrize("body", chosen)


def each_command(is_wanted):
    chosen = [pytest.param(it, id=it.place) for it in commands() if is_wanted(it.arguments)]
    assert chosen
    return pytest.mark.parametrize("command", chosen)


def leads_somewhere(page, link):
    file, _, anchor = link.partition("#")
    target = (page.path.parent / file).resolve() if file else page.path
    return target.exists() and (not anchor or anchor in PAGES[target].anchors)


@each_page
def test_every_relative_link_and_anchor_resolves(page):
    relative = (link for link in page.links if not link.startswith("https://"))
    assert [link for link in relative if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    readme = PAGES[ROOT / "README.md"]
    assert PAGES.keys() - {ROOT / link for link in readme.links} == {readme.path}


@each_page
def test_the_files_modules_and_make_targets_that_a_page_names_exist(page):
    code = "\n".join([*page.spans, *(block.text for block in page.blocks)])
    folders = "benchmarks|crds|docs|examples|geometries|manifests|operator|tests|tools"
    paths = re.findall(rf"(?<![\w/.-])(?:{folders})/[\w./*-]*", code)
    modules = re.findall(r"python -m ([\w.]+)", code)
    targets = re.findall(r"^make ([\w-]+)", code, re.M)

    assert [path for path in paths if not any(ROOT.glob(path.rstrip(".")))] == []
    assert [module for module in modules if not find_spec(module)] == []
    assert set(targets) <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))


@each_document(lambda body: "kind" in body and body["kind"] not in ("Pod", "ResourceClaimTemplate"))
def test_a_policy_is_valid_and_has_no_unknown_field(body):
    assert body["apiVersion"] == f"{names.GROUP}/{names.VERSION}"
    assert body["metadata"]["name"]
    SPECS[body["kind"]].model_validate(body["spec"], extra="forbid", by_name=False)


@each_document(lambda body: "kind" in body and body["kind"] == "ResourceClaimTemplate")
def test_a_claim_is_one_that_the_planner_carves_for(body):
    asking = with_claims(pod("asking"), body)
    body = body | {"metadata": body["metadata"] | {"namespace": "team"}}
    assert DraWorld(dra_node("n1", ""), body, asking).plan().placements


@each_document(lambda body: isinstance(body, list) and "models" in body[0])
def test_a_geometry_table_can_be_read(body):
    table = parse_table({"table.yaml": yaml.safe_dump(body)})
    assert all(table.for_model(model) for entry in body for model in entry["models"])


@each_document(lambda body: "resources" in body and "limits" in body["resources"])
def test_a_pod_with_these_limits_gets_a_place(body, tmp_path):
    pod = saved.pod("manual/example", limits=body["resources"]["limits"])
    (tmp_path / "all.json").write_text(json.dumps(saved.as_list(saved.node("n", ""), pod)))

    plan = json.loads(saved.run("plan", "-f", tmp_path / "all.json", "-o", "json").stdout)

    assert [placed["pod"] for placed in plan["placements"]] == ["manual/example"]


@each_document(lambda body: "metadata" in body and "kind" not in body)
def test_a_pods_annotations_are_known(body):
    notes = body["metadata"]["annotations"]
    pod = parse_pod(saved.pod("example", "1g.10gb", metadata=body["metadata"]))

    assert notes.keys() <= POD_ANNOTATIONS
    assert (pod.duration is not None) == (names.DURATION_ANNOTATION in notes)


@each_page
def test_the_commands_and_flags_that_a_page_names_exist(page):
    calls = [arguments_in(it[8:]) for it in page.spans if re.match("reslice [a-z]", it)]
    calls += [it.arguments for it in commands() if it.place.startswith(f"{page.name}:")]
    for name, *words in calls:
        known = {flag for it in COMMANDS[name].params for flag in (*it.opts, *it.secondary_opts)}
        assert {word for word in words if re.match(r"--?\w", word)} <= known


def needs_no_cluster(arguments):
    """Nor a GPU. What comes through a pipe comes from kubectl."""
    offline = arguments[0] in ("completion", "geometries", "import", "simulate")
    return (offline or "-f" in arguments) and "-" not in arguments


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """A clone's examples, and the files that the manual tells its reader to write or save."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    parted = {"all": [{"devices": "all", "mig-enabled": True, "mig-devices": {"1g.10gb": 7}}]}
    files = {
        "cluster.json": saved.as_list(saved.node("n", "")),
        "my-new-pods.yaml": saved.pod("new", "1g.10gb"),
        "my-table.yaml": [{"models": ["A30"], "allowedGeometries": [{"1g.6gb": 4}]}],
        "old/mig.yaml": {"version": "v1", "mig-configs": parted},
    }
    (tmp_path / "old").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    monkeypatch.chdir(tmp_path)


@each_command(needs_no_cluster)
@pytest.mark.usefixtures("readers_folder")
def test_a_command_that_needs_no_cluster_runs_as_shown(command):
    done = saved.run(*command.arguments)

    assert done.exit_code == command.status, done.output
    assert done.stdout if command.status == 0 else done.stderr
    assert command.shown is None or re.fullmatch(pattern_of(command.shown), done.stdout), (
        done.stdout
    )
