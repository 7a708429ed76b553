"""JSON and YAML, read one object at a time, so that a large List is never in memory whole.

Numbers stay text, since only the field can tell: `gpu.count: 8` is a label. Each parser yields
the items of a List that it has taken out, and then the document with the rest. `JsonParser` can
first offer an item as text, to a caller that has a quicker way to read it.
"""

import json
import re
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, TextIO

import msgspec
import yaml

from reslice.cli.errors import InputError
from reslice.model.records import Json
from reslice.model.tables import PLAINER_YAML
from reslice.model.text import quoted

MAX_OBJECT_MIB = 8
"""In JSON. The API server stores at most 1.5 MiB, before indentation."""
MAX_DEPTH = 100
FREE_ALIAS_VALUES = 500_000
ALIAS_FACTOR = 20
"""Aliases may repeat `FREE_ALIAS_VALUES`, and this many more for each value that is written."""

Taker = Callable[[msgspec.Raw], bool]
"""Is offered the text of an object, and says whether it has dealt with it."""

_BATCH = 1 << 18
_BATCH_DECODER = msgspec.json.Decoder(list[msgspec.Raw])
_LOOKAHEAD = MAX_OBJECT_MIB << 20
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False)
_SPACE = re.compile(r"\s*")
_BETWEEN_OBJECTS = re.compile(r'\}\s*,\s*(\{\s*"\w+")')
_SEPARATORS = re.compile(r"(?:\s|---|\ufeff)*+")
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_TOO_DEEP = "nested too deep for a Kubernetes object"
_NO_BREAK = "found a no-break space, as from a web page, where YAML needs a plain one"
_PASTED = {
    r"\s*```": "found a Markdown fence; remove it",
    r"\s*//": "found a comment with //, which neither JSON nor YAML has",
    r" *(-|[^#:]*:)?\xa0": _NO_BREAK,
}


def with_kind(item: Any, document: Json) -> bool:
    """Give an item of a PodList the kind that the API server leaves out. False if it has none."""
    kind = document.get("kind")
    if isinstance(item, dict) and not item.get("kind") and isinstance(kind, str):
        item["kind"] = kind.removesuffix("List")
    return isinstance(item, dict) and bool(item.get("kind"))


class JsonParser:
    """Walks the outermost braces itself, and leaves each value in them to `json`."""

    def __init__(self, start: str, rest: TextIO, take: Taker | None = None) -> None:
        self._text, self._rest, self._take = start, rest, take
        self._at = self._lines_before = 0
        self._ended = False

    def __iter__(self) -> Iterator[Any]:
        while self._peek(_SEPARATORS):
            for _ in self._members("]") if self._peek() == "[" else range(1):
                yield (yield from self._document()) if self._peek() == "{" else self._value()

    def _document(self) -> Generator[Any, None, Json]:
        document: Json = {}
        for _ in self._members("}"):
            if self._peek() != '"':
                raise self._error("expected a name in double quotes", self._at)
            key = self._value()
            self._expect(":")
            if self._peek() == "[" and key == "items":
                document[key] = []
                for item in self._items():
                    if with_kind(item, document):
                        yield item
                    else:
                        document[key].append(item)
            else:
                document[key] = self._value()
        return document

    def _items(self) -> Iterator[Any]:
        """The values of an array, less those that `take` accepts."""
        singly = 0
        for _ in self._members("]"):
            start = self._at
            yield self._value()
            singly -= self._at - start
            if self._take and singly <= 0:
                batch = self._batch()
                singly = 0 if batch else _BATCH
                for text in batch:
                    if not self._take(text):
                        yield self._decoded(text)

    def _batch(self) -> list[msgspec.Raw]:
        """Step over the objects that follow the one just read, without building them.

        They are taken to end where the same separator and first key last appear. If that is
        inside an object, or the text is flawed, it does not decode, and nothing is returned.
        """
        between = _BETWEEN_OBJECTS.match(self._text, self._at - 1)
        if not between:
            return []
        start = between.start(1)
        end = self._text.rfind(between[0], start, start + _BATCH) + 1
        try:
            batch = _BATCH_DECODER.decode(f"[{self._text[start:end]}]") if end else []
        except (ValueError, RecursionError):
            return []
        self._at = end or self._at
        return batch

    def _decoded(self, text: msgspec.Raw) -> Any:
        try:
            return _DECODER.decode(bytes(text).decode())
        except RecursionError:
            raise self._error(_TOO_DEEP, self._at) from None

    def _members(self, closer: str) -> Iterator[None]:
        """Step into brackets, and pause before each member."""
        self._at += 1
        while self._peek() != closer:
            yield
            if self._text.startswith(",", self._at):
                self._at += 1
            elif self._peek() != closer:
                self._expect(",")
        self._at += 1

    def _expect(self, sign: str) -> None:
        if self._peek() != sign:
            raise self._error(f"expected '{sign}'", self._at)
        self._at += 1

    def _peek(self, skipped: re.Pattern[str] = _SPACE) -> str:
        if not self._ended and len(self._text) - self._at < _LOOKAHEAD:
            more = self._rest.read(2 * _LOOKAHEAD)
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
            self._ended = len(more) < 2 * _LOOKAHEAD
        if match := skipped.match(self._text, self._at):
            self._at = match.end()
        return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        """The caller has peeked at it."""
        try:
            value, self._at = _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            at = len(self._text) if error.msg.startswith("Unterminated") else error.pos
            raise self._error(error.msg.lower(), at) from None
        except RecursionError:
            raise self._error(_TOO_DEEP, self._at) from None
        return value

    def _error(self, cause: str, at: int) -> InputError:
        if re.fullmatch(r"[-\w.\\]{0,6}\s*", self._text[at:]):
            too_large = f"an object is larger than {MAX_OBJECT_MIB} MiB"
            cause = "it ends inside an object; the file is cut off" if self._ended else too_large
        line = self._lines_before + self._text.count("\n", 0, at) + 1
        return InputError(f"JSON, line {line}: {cause}")


@dataclass(slots=True)
class _Open:
    """A mapping or a list whose end is yet to come."""

    value: Any
    anchor: str | None = None
    size_before: int = 0
    key: str | None = None


class YamlParser:
    """Builds values from the parser's events. PyYAML's composer crashes on deep nesting."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._documents: list[Any] = []
        self._open = [_Open(self._documents)]
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._written = self._repeated = 0

    def __iter__(self) -> Iterator[Any]:
        event = None
        try:
            for event in yaml.parse(self._text, yaml.CSafeLoader):
                self._written += 1
                if type(event) is yaml.ScalarEvent:
                    null = not event.style and event.value in _NULLS
                    self._add(None if null else event.value, event.anchor, 1)
                else:
                    yield from self._structure(event)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            cause = pasted_flaw(self._text, line) or f"line {line}: {_plainer(error)}"
            raise InputError(f"YAML, {cause}") from None
        except yaml.YAMLError:
            raise InputError("this is not text; expected YAML or JSON") from None
        except ValueError as error:
            line = event.start_mark.line + 1 if event and event.start_mark else 1
            raise InputError(f"YAML, line {line}: {error}") from None

    def _structure(self, event: yaml.Event) -> list[Any]:
        size = self._written + self._repeated
        if isinstance(event, yaml.CollectionStartEvent):
            if len(self._open) > MAX_DEPTH:
                raise ValueError(f"nested more than {MAX_DEPTH} deep")
            empty: object = {} if isinstance(event, yaml.MappingStartEvent) else []
            self._open.append(_Open(empty, event.anchor, size))
        elif isinstance(event, yaml.CollectionEndEvent):
            done = self._open.pop()
            self._add(_merged(done.value), done.anchor, size - done.size_before)
            return self._finished_items()
        elif isinstance(event, yaml.AliasEvent):
            self._repeat(event.anchor or "")
        elif isinstance(event, yaml.DocumentEndEvent):
            return [self._documents.pop()]
        return []

    def _finished_items(self) -> list[Any]:
        """The latest item stays: where a file is cut, its flaws would hide the real cause."""
        if len(self._open) != 3 or self._open[1].key != "items":
            return []
        document, items = self._open[1].value, self._open[2].value
        ready = isinstance(items, list) and len(items) > 1 and with_kind(items[-2], document)
        return [items.pop(-2)] if ready else []

    def _repeat(self, anchor: str) -> None:
        if anchor not in self._anchors:
            raise ValueError(f"the alias {quoted(anchor)} has no complete anchor before it")
        value, size = self._anchors[anchor]
        self._repeated += size
        if self._repeated > FREE_ALIAS_VALUES + ALIAS_FACTOR * self._written:
            raise ValueError(f"aliases expand to more than {FREE_ALIAS_VALUES:,} values")
        self._add(value, None, size)

    def _add(self, value: Any, anchor: str | None, size: int) -> None:
        if anchor:
            self._anchors[anchor] = value, size
        parent = self._open[-1]
        if type(parent.value) is list:
            parent.value.append(value)
        elif parent.key is not None:
            parent.value[parent.key] = value
            parent.key = None
        elif isinstance(value, dict | list):
            raise ValueError("a key is not text; is this a template that is yet to be filled in?")
        elif value and value[0] == "\xa0":
            raise ValueError(_NO_BREAK)
        elif value in parent.value:
            hint = "; is a '---' missing?" if len(self._open) == 2 else ""
            raise ValueError(f"the key {quoted(value)} appears twice{hint}")
        else:
            parent.key = value or ""


def _merged(value: Any) -> Any:
    """Apply YAML's `<<` key: own keys win, then earlier sources."""
    if type(value) is dict and "<<" in value:
        sources = value.pop("<<")
        for source in sources if isinstance(sources, list) else [sources]:
            if not isinstance(source, dict):
                raise ValueError("'<<' merges only mappings")
            value = source | value
    return value


def pasted_flaw(text: str, line: int) -> str | None:
    """What copying has left near a syntax error. The parser often stumbles a little later."""
    lines = text.split("\n", line)[:line]
    for number in range(max(line - 3, 0), len(lines)):
        for pattern, flaw in _PASTED.items():
            if re.match(pattern, lines[number]):
                return f"line {number + 1}: {flaw}"
    return None


def _plainer(error: yaml.MarkedYAMLError) -> str:
    problem = error.problem or ""
    if "end of stream" in problem:
        return "it ends inside quotes; the file is cut off"
    return PLAINER_YAML.get(problem, f"{problem} ({error.context})" if error.context else problem)
