"""The base of everything that is stored as JSON or YAML and checked on the way in."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from reslice.model.text import printable

Json = dict[str, Any]


class Record(BaseModel):
    """Frozen, with camelCase keys. Keys that a later release added are ignored."""

    model_config = ConfigDict(
        frozen=True,
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
    )


def cause_of(error: ValueError) -> str:
    """One line for a parse error, in place of pydantic's report."""
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"]))
    message = first["msg"].removeprefix("Value error, ")
    return printable(f"{place}: {message}" if place else message)
