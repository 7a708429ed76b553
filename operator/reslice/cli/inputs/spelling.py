"""The fields of a typed policy that the API server would not have taken."""

from collections.abc import Iterator
from difflib import get_close_matches

from reslice.model.records import Json, Record
from reslice.model.text import quoted


def unknown_fields(model: type[Record], raw: Json, path: str = "") -> Iterator[str]:
    """Each with the field that was probably meant."""
    known = {field.alias or name: field.annotation for name, field in model.model_fields.items()}
    for key, value in sorted(raw.items()):
        inner = known.get(key)
        if key not in known:
            meant = get_close_matches(key[:64], known, 1, 0.7)
            yield quoted(path + key) + (f" (did you mean {meant[0]}?)" if meant else "")
        elif isinstance(inner, type) and issubclass(inner, Record) and isinstance(value, dict):
            yield from unknown_fields(inner, value, f"{path}{key}.")
