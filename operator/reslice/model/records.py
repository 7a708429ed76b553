"""The base of everything that is stored as JSON or YAML and checked on the way in."""

from dataclasses import dataclass, field
from typing import Any, TypeVar, dataclass_transform

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from reslice.model.text import printable

Json = dict[str, Any]
_T = TypeVar("_T")


class Record(BaseModel):
    """Frozen, with camelCase keys. Keys that a later release added are ignored."""

    model_config = ConfigDict(
        frozen=True,
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
    )


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen_for_mypy(cls: type[_T]) -> type[_T]:
    """Make a dataclass that only the type checker keeps frozen.

    `frozen=True` sets each field through a call, which was a third of the time to read a pod.
    """
    return dataclass(slots=True)(cls)


def cause_of(error: ValueError) -> str:
    """One line for a parse error, in place of pydantic's report."""
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"]))
    message = first["msg"].removeprefix("Value error, ")
    return printable(f"{place}: {message}" if place else message)
