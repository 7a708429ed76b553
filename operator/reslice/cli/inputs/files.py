"""The Kubernetes objects in saved files."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from reslice.cli.errors import InputError
from reslice.cli.inputs.parsers import JsonParser, Taker, YamlParser, with_kind
from reslice.model.records import Json
from reslice.model.tables import files_of
from reslice.model.text import listed, quoted

_SUFFIXES = (".json", ".yaml", ".yml")
_JSON = re.compile(r'\s*(\[\s*)*\{\s*"')
_PRINTED_FOR_PEOPLE = re.compile(r"\s*((NAMESPACE|NAME)  +[A-Z]|Name:  +\S)")
_SAVE = "save objects with: kubectl get nodes,pods -A -o yaml"


def files_in(paths: Iterable[Path]) -> Iterator[Path]:
    """As for kubectl, a folder stands for the JSON and YAML files directly in it."""
    for path in paths:
        with _blaming(path):
            if str(path) == "-" or not path.is_dir():
                yield path
            elif inside := sorted(p for p in path.iterdir() if p.suffix.lower() in _SUFFIXES):
                yield from inside
            else:
                raise InputError(f"the folder holds no {listed(_SUFFIXES)} file")


def name_of(path: Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{name_of(path)}: {error.strerror}") from None
    except (InputError, UnicodeError) as error:
        raise InputError(f"{name_of(path)}: {error}") from None


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    """A file's text. An `InputError` from within gets the file's name."""
    piped = str(path) == "-"
    with _blaming(path), open(0 if piped else path, "rb", closefd=not piped) as data:
        yield io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), errors="replace")


def texts_in(configmap: Json) -> dict[str, str]:
    """By key, also those that kubectl has filed as binary because they are not UTF-8."""
    return {
        key: it if isinstance(it, str) else it.decode(json.detect_encoding(it), "replace")
        for key, it in files_of(configmap).items()
    }


def objects_in(text: TextIO, take: Taker | None = None) -> Iterator[Json]:
    """Every object, each with its `kind`, but for the items of a JSON List that `take` accepts."""
    start = text.read(4096)
    if _PRINTED_FOR_PEOPLE.match(start):
        raise InputError(f"this is a table or a description that kubectl printed; {_SAVE}")
    parser = (
        JsonParser(start, text, take) if _JSON.match(start) else YamlParser(start + text.read())
    )
    empty = True
    for document in parser:
        if document is None:
            continue
        empty = False
        if isinstance(document, dict) and not _is_list(document):
            yield document
        else:
            yield from _unpacked(document)
    if empty:
        raise InputError(f"the file is empty; {_SAVE}")


def _unpacked(document: Any) -> Iterator[Json]:
    pending = [document]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += reversed(value)
        elif not isinstance(value, dict):
            found = quoted(value) if isinstance(value, str) else json.dumps(value)
            raise InputError(f"expected a Kubernetes object, not {found}; {_SAVE}")
        elif _is_list(value):
            for item in value["items"] or ():
                with_kind(item, value)
            pending += reversed(value["items"] or ())
        else:
            yield value


def _is_list(value: Json) -> bool:
    kind = value.get("kind")
    if "items" in value:
        if not (isinstance(kind, str) and kind.endswith("List")):
            raise InputError("it has items but no 'kind: List' after them; the file is cut off")
        if not isinstance(value["items"], list | None):
            raise InputError(f"the items of a {quoted(kind)} are not a list")
        return True
    if "allowedGeometries" in value:
        wrap = "reslice geometries -f FILE --configmap"
        raise InputError(f"this is a bare geometry table; make a ConfigMap of it with: {wrap}")
    if not kind or not isinstance(kind, str):
        keys = listed(map(quoted, value), 4) or "none"
        raise InputError(f"an object has no kind (its keys: {keys}); is the file cut off?")
    if not (kind.isascii() and kind.replace("-", "").isalnum()):
        raise InputError(f"{quoted(kind)} is not a kind such as Pod")
    if kind == "Table" and "rows" in value:
        raise InputError(f"this is a table; {_SAVE}")
    return False
