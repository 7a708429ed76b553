"""Derives the manual's reference pages from the commands and the CRDs."""

import inspect
import json
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from typing import Any, get_args, get_type_hints

import typer

from reslice.cli.main import app
from reslice.model.records import Json

_GENERATED = "<!-- Generated from {} by `make generate`. -->"
_FLAGS = """\
# Flags

What `reslice COMMAND --help` prints, for every command. A flag outranks its variable.
[Commands](commands.md) has the exit statuses, and the habits that all commands share."""
_FIELDS = """\
# Policy fields

What `kubectl explain` prints. Both kinds are cluster-scoped, in `reslice.dev/v1alpha1`.
[Policies](policies.md) and [Sharing](sharing.md) show them in use."""


def flags_page() -> str:
    parts = [_GENERATED.format("reslice.cli"), _FLAGS]
    group: Any = typer.main.get_command(app)
    for registered in app.registered_commands:
        command = group.commands[registered.name]
        hints = get_type_hints(registered.callback, include_extras=True)
        rows = (_parameter(it, *get_args(hints[it.name])) for it in command.params)
        parts += [
            f"## reslice {command.name}",
            inspect.cleandoc(command.help).replace("<", r"\<"),
            _table(("Flag or argument", "Variable", "Default", "Meaning"), rows),
        ]
    return "\n\n".join(parts) + "\n"


def _parameter(parameter: Any, kind: Any, declared: Any) -> Sequence[str]:
    """From the declaration: typer's own help lines change between its releases."""
    choices = "|".join(_choices(kind))
    value = parameter.metavar or choices or "VALUE"
    if parameter.param_type_name == "argument":
        name = value
    else:
        name = ", ".join([*sorted(parameter.opts, key=len), *parameter.secondary_opts])
        name += "" if kind is bool else f" {value}"
    meaning = parameter.help + _bounds(declared.min, declared.max)
    return _code(name), _code(parameter.envvar), _default(parameter), meaning


def _choices(kind: Any) -> list[str]:
    options = get_args(kind) or (kind,)
    enums = (it for it in options if isinstance(it, type) and issubclass(it, Enum))
    return [member.value for enum in enums for member in enum]


def _default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    if isinstance(parameter.default, bool):
        return "on" if parameter.default else "off"
    return _code(parameter.default)


def fields_page(crds: Iterable[Json]) -> str:
    parts = [_GENERATED.format("reslice.model"), _FIELDS]
    for crd in crds:
        schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        parts += [
            f"## {crd['spec']['names']['kind']}",
            schema["description"],
            _table(("Field", "Type", "Default", "Meaning"), _fields(schema, "")),
        ]
    return "\n\n".join(parts) + "\n"


def _fields(parent: Json, prefix: str) -> Iterator[Sequence[str]]:
    for name, field in parent.get("properties", {}).items():
        default = field.get("default", {})
        text = "" if default == {} else json.dumps(default).strip('"')
        meaning = field["description"] + _bounds(field.get("minimum"), field.get("maximum"))
        shown = "required" if name in parent.get("required", ()) else _code(text)
        yield _code(prefix + name), _type(field), shown, meaning
        yield from _fields(field, f"{prefix}{name}.")
        yield from _fields(field.get("items", {}), f"{prefix}{name}[].")


def _type(field: Json) -> str:
    if "enum" in field:
        return ", ".join(map(_code, field["enum"]))
    if "items" in field:
        return f"list of {_type(field['items'])}s"
    if "additionalProperties" in field:
        return f"map to {_type(field['additionalProperties'])}s"
    return str(field["type"])


def _bounds(least: int | None, most: int | None) -> str:
    if least is None:
        return ""
    return f" At least {least:,}." if most is None else f" From {least:,} to {most:,}."


def _code(value: object) -> str:
    return "" if value in (None, "") else f"`{value}`"


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    header, *body = (
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |"
        for row in (titles, *rows)
    )
    return "\n".join([header, "|---" * len(titles) + "|", *body])
