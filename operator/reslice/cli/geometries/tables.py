"""Validates geometry tables, and prints them as a ConfigMap."""

import io
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import typer

from reslice.cli.errors import InputError, warn
from reslice.cli.inputs.files import files_in, objects_in, opened, texts_in
from reslice.cli.inputs.validation import ConfigMap, checked
from reslice.cli.rendering.objects import as_yaml
from reslice.cli.rendering.screen import Screen
from reslice.model.annotations import Status
from reslice.model.buildable import complete_entry
from reslice.model.families import Family, families, model_key
from reslice.model.hardware import Gpu
from reslice.model.names import GEOMETRY_CONFIGMAP, NAMESPACE
from reslice.model.nodes import parse_node
from reslice.model.tables import Table, TableError, parse_table
from reslice.model.text import counted
from reslice.planner.policy_status import table_warnings
from reslice.planning.snapshot import Snapshot

MAX_CHARACTERS = 1 << 22

_HOLDS_OBJECTS = re.compile(r'^[^#\n]*\b(apiVersion|kind)"?:', re.MULTILINE)


def read_tables(paths: Iterable[Path]) -> dict[str, str]:
    """Each valid table, by the key that it has or would have in the ConfigMap."""
    tables: dict[str, str] = {}
    for path in files_in(paths):
        with opened(path) as stream:
            text = stream.read(MAX_CHARACTERS + 1)
            if len(text) > MAX_CHARACTERS:
                raise InputError("it is larger than a ConfigMap can be")
            key = "geometries.yaml" if str(path) == "-" else re.sub(r"(?a)[^-.\w]", "-", path.name)
            try:
                found = _in_configmaps(text) if _HOLDS_OBJECTS.search(text) else {key: text}
                parse_table(found)
            except ValueError as error:
                raise InputError(str(error)) from None
            if twice := tables.keys() & found:
                raise InputError(f"an earlier file also has the key {min(twice)}")
            tables |= found
    return tables


def _in_configmaps(text: str) -> dict[str, str]:
    """A lone ConfigMap of another name is taken too: it may be nos's."""
    found = [
        checked(ConfigMap, raw)
        for raw in objects_in(io.StringIO(text))
        if raw["kind"].lower() == "configmap"
    ]
    ours = [raw for raw in found if raw["metadata"].get("name") == GEOMETRY_CONFIGMAP] or found
    if len(ours) != 1:
        raise InputError(f"expected a table or one ConfigMap {GEOMETRY_CONFIGMAP}")
    return texts_in(ours[0])


def _parsed(tables: Mapping[str, str]) -> Table:
    try:
        return parse_table(tables)
    except TableError as error:
        raise InputError(str(error)) from None


def _warnings(table: Table) -> list[str]:
    """What the planner would say in a cluster that has one GPU of every known model."""
    named = [(m, family) for family in families() for m in family.models if table.for_model(m)]
    # The first spelling of a model stands for the others.
    models = {model_key(model): (model, family) for model, family in reversed(named)}
    gpus = tuple(Gpu(0, "", model, 0, family.grid) for model, family in models.values())
    node = parse_node({"metadata": {"name": ""}})
    return table_warnings(Snapshot(0, (replace(node, status=Status(gpus=gpus)),), (), (), table))


def show_validation(tables: Mapping[str, str]) -> None:
    screen, table = Screen(), _parsed(tables)
    doubts = _warnings(table)
    but = f", with {counted(len(doubts), 'warning')}" if doubts else ""
    restricted = counted(len(table.geometries), "GPU model")
    screen.say(f"The table is valid{but}. It restricts {restricted}.", style="bold")
    for doubt in doubts:
        screen.say(doubt, 2, "yellow")


def print_configmap(chosen: Iterable[Family], tables: Mapping[str, str]) -> None:
    data = {}
    for family in chosen:
        if not family.profiles:
            raise InputError(f"the profiles of the {family.family} are not known")
        data[f"{family.family.lower()}.yaml"] = complete_entry(family.models, family.grid)
    if not data and not tables:
        raise InputError("--configmap needs a model, or a table with -f")
    data |= tables
    for doubt in _warnings(_parsed(data)):
        warn(doubt)
    configmap = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": GEOMETRY_CONFIGMAP, "namespace": NAMESPACE},
        "data": data,
    }
    typer.echo(as_yaml([configmap]), nl=False)
