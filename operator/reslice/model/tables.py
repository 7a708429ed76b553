"""Allowed-geometry tables: the files in the geometry ConfigMap, in nos's format."""

import base64
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import yaml

from reslice.model.families import model_key
from reslice.model.profiles import checked_profile
from reslice.model.records import Json
from reslice.model.text import printable, quoted

MAX_BYTES = 256 << 10
"""Over all keys. `kubectl apply` takes no more, and YAML's worst cases are quadratic."""
MAX_DEPTH = 8
MAX_PER_MODEL = 1000
"""Geometries. The planner tries to build each, and no complete table has more than 64."""
MAX_ALLOWANCES = 20_000
"""Pairs of a model and a geometry, over all keys. Aliases can multiply them far beyond a file's
size."""

_MISSPELLINGS = {"7g.79gb": "7g.80gb"}
PLAINER_YAML = {
    "found character that cannot start any token": "found a tab, `, @ or % where YAML allows none",
    "mapping values are not allowed in this context": (
        "found a ':' where YAML allows none; check the indentation, and that the colon in the "
        "line before is followed by a plain space, not a no-break one"
    ),
}


class TableError(ValueError):
    def __init__(self, key: str, line: int, cause: str) -> None:
        super().__init__(f"key {key}, line {line}: {cause}")


@dataclass(frozen=True, slots=True)
class Geometry:
    counts: tuple[tuple[str, int], ...]
    origin: str = ""

    def __str__(self) -> str:
        return "{" + ", ".join(f"{profile}: {count}" for profile, count in self.counts) + "}"

    def covers(self, counts: Mapping[str, int]) -> bool:
        allowed = dict(self.counts)
        return all(count <= allowed.get(profile, 0) for profile, count in counts.items())


@dataclass(frozen=True, slots=True)
class Table:
    geometries: Mapping[str, tuple[Geometry, ...]] = field(default_factory=dict)
    """By `model_key`. Entries for the same model add up."""
    models: tuple[str, ...] = ()
    """As the user spelled them."""

    def for_model(self, model: str) -> tuple[Geometry, ...] | None:
        """None if the table does not restrict this model."""
        return self.geometries.get(model_key(model))


def files_of(configmap: Json) -> dict[str, str | bytes]:
    """kubectl files whatever is not UTF-8, such as PowerShell's UTF-16, under binaryData."""
    binary = {k: base64.b64decode(text) for k, text in (configmap.get("binaryData") or {}).items()}
    return {**binary, **(configmap.get("data") or {})}


def parse_table(files: Mapping[str, str | bytes]) -> Table:
    geometries: dict[str, dict[Geometry, None]] = {}
    models: dict[str, None] = {}
    allowances = size = 0
    for key, content in sorted(files.items()):
        size += len(key) + len(content)
        if size > MAX_BYTES:
            raise TableError(key, 1, f"the keys together hold more than {MAX_BYTES >> 10} KiB")
        for line, names, allowed in _File(key).entries(content):
            allowances += len(names) * max(len(allowed), 1)
            if allowances > MAX_ALLOWANCES:
                cause = f"more than {MAX_ALLOWANCES} pairs of a model and a geometry"
                raise TableError(key, line, cause)
            for name in names:
                known = geometries.setdefault(model_key(name), {})
                known.update(dict.fromkeys(allowed))
                if len(known) > MAX_PER_MODEL:
                    cause = f"more than {MAX_PER_MODEL} geometries for {quoted(name)}"
                    raise TableError(key, line, cause)
                models[name] = None
    return Table({model: tuple(allowed) for model, allowed in geometries.items()}, tuple(models))


class _Entry(NamedTuple):
    line: int
    models: list[str]
    geometries: list[Geometry]


class _File:
    """Walks YAML's node tree rather than loaded values, since only nodes know their line."""

    def __init__(self, key: str) -> None:
        self._key = key
        # An alias is the same node again, so it is read once.
        self._geometry = cache(self._read_geometry)

    def entries(self, content: str | bytes) -> Iterator[_Entry]:
        documents = self._compose(content)
        if not documents:
            raise TableError(self._key, 1, "the file is empty; remove the key, or write []")
        for document in documents:
            for entry in self._list(document, "a list of entries, each starting with '- models:'"):
                yield self._entry(entry)

    def _compose(self, content: str | bytes) -> list[yaml.Node]:
        try:
            self._check_depth(yaml.parse(content, yaml.CSafeLoader))
            documents = list(yaml.compose_all(content, yaml.CSafeLoader))
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            start = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
            context = f" ({error.context}{start})" if error.context else ""
            cause = PLAINER_YAML.get(error.problem or "", f"{error.problem}{context}")
            raise TableError(self._key, line, printable(cause)) from None
        except yaml.reader.ReaderError as error:
            data = content.encode() if isinstance(content, str) else content
            line = data.count(b"\n", 0, error.position) + 1
            raise TableError(self._key, line, f"{error.reason}; save the file as UTF-8") from None
        return [document for document in documents if not document.tag.endswith(":null")]

    def _check_depth(self, events: Iterable[yaml.Event]) -> None:
        """The C composer recurses, and would crash the process on deep nesting."""
        depth = 0
        for event in events:
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH and event.start_mark:
                cause = f"nested more than {MAX_DEPTH} deep"
                raise TableError(self._key, event.start_mark.line + 1, cause)

    def _entry(self, node: yaml.Node) -> _Entry:
        fields = self._mapping(node, "an entry with models and allowedGeometries")
        for name, (key, _) in fields.items():
            if name not in ("models", "allowedGeometries"):
                cause = f"unknown field {quoted(name)}; expected models or allowedGeometries"
                raise self._error(key, cause)
        for name in ("models", "allowedGeometries"):
            if name not in fields:
                raise self._error(node, f"the entry lacks {name}")
        models = self._list(fields["models"][1], "a list of models, such as [A30]")
        allowed = self._list(fields["allowedGeometries"][1], "a list such as [{1g.10gb: 7}]")
        if not models:
            raise self._error(fields["models"][1], "the list of models is empty")
        names = [self._text(model, "a model's name") for model in models]
        return _Entry(node.start_mark.line + 1, names, list(map(self._geometry, allowed)))

    def _read_geometry(self, node: yaml.Node) -> Geometry:
        counts: Counter[str] = Counter()
        for name, (key, value) in self._mapping(node, "a geometry such as {1g.10gb: 7}").items():
            spelling = name.lower().replace("gb.", "gb+")
            try:
                profile = checked_profile(_MISSPELLINGS.get(spelling, spelling))
            except ValueError as error:
                hint = "; put a space after the colon" if ":" in name else ""
                raise self._error(key, f"{error}{hint}") from None
            count = self._text(value, f"a count for {profile}")
            if not (count.isascii() and count.isdigit() and len(count) <= 3 and int(count) > 0):
                cause = f"the count of {profile} must be a whole number from 1 to 999"
                raise self._error(value, f"{cause}, not {quoted(count)}")
            if profile in counts:
                raise self._error(key, f"{profile} appears twice")
            counts[profile] = int(count)
        return Geometry(tuple(counts.items()), f"key {self._key}, line {node.start_mark.line + 1}")

    def _mapping(self, node: yaml.Node, expected: str) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode):
            raise self._unexpected(node, expected)
        if len(node.value) > 32:
            raise self._error(node, "more than 32 fields")
        fields: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            name = self._text(key, "a name")
            if name in fields:
                raise self._error(key, f"{quoted(name)} appears twice; is a '-' missing?")
            fields[name] = key, value
        return fields

    def _list(self, node: yaml.Node, expected: str) -> list[yaml.Node]:
        if not isinstance(node, yaml.SequenceNode):
            raise self._unexpected(node, expected)
        return list(node.value)

    def _text(self, node: yaml.Node, expected: str) -> str:
        if not isinstance(node, yaml.ScalarNode) or not 0 < len(node.value.strip()) <= 200:
            raise self._unexpected(node, expected)
        return str(node.value).strip()

    def _unexpected(self, node: yaml.Node, expected: str) -> TableError:
        """Quoting the text shows up what an editor hides, such as a no-break space."""
        is_text = isinstance(node, yaml.ScalarNode) and node.value
        found = f", not {quoted(node.value)}" if is_text else ""
        return self._error(node, f"expected {expected}{found}")

    def _error(self, node: yaml.Node, cause: str) -> TableError:
        return TableError(self._key, node.start_mark.line + 1, cause)
