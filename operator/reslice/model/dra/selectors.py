"""Evaluates the CEL selectors of claims and classes, as the scheduler would.

Kubernetes' quantities and versions are integers here. The API server has checked each selector's
types, so none can tell.
"""

import re
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any

from reslice.model.dra import DRIVER
from reslice.model.dra.devices import OF_ONE_GPU, Attribute, Device, Version
from reslice.model.quantities import amounts
from reslice.model.text import printable

MAX_EXPRESSION = 10 * 1024
"""The API server's limit."""

_PART = 2**20
"""Above any one number of a version."""
_LITERAL = re.compile(r"""["']([a-z0-9][-a-z0-9.]*)["']""")


class SelectorError(Exception):
    """A selector cannot be evaluated."""


def selects(expressions: Iterable[str], device: Device) -> bool:
    """Whether all are true of the device. As in the scheduler, the first false one decides."""
    return all(_evaluate(expression, device) for expression in expressions)


@lru_cache(maxsize=1024)
def tells_gpus_apart(expression: str) -> bool:
    return any(name in expression for name in OF_ONE_GPU)


def _evaluate(expression: str, device: Device) -> bool:
    answer = _answer(expression, device if tells_gpus_apart(expression) else _common(device))
    if isinstance(answer, str):
        raise SelectorError(answer)
    return answer


@lru_cache(maxsize=1 << 14)
def _common(device: Device) -> Device:
    return device.of_any_like_gpu


@lru_cache(maxsize=1 << 16)
def _answer(expression: str, device: Device) -> bool | str:
    """Returns the truth, or what went wrong."""
    if len(expression) > MAX_EXPRESSION:
        return f"a selector has over {MAX_EXPRESSION:,} characters"
    # Kubernetes gives an empty map for a domain that a device lacks.
    domains = _LITERAL.findall(expression)
    fields = {
        "driver": DRIVER,
        "allowMultipleAllocations": False,
        "attributes": _by_domain(device.attributes, domains),
        "capacity": _by_domain(device.capacity, domains),
    }
    try:
        value = _compiled(expression).eval(data={"device": fields}).value()
    except RuntimeError as error:
        value = error
    if isinstance(value, bool):
        return value
    return f"the selector {printable(expression, 80)} fails: {printable(str(value), 120)}"


def _by_domain(values: Iterable[tuple[str, Attribute]], domains: list[str]) -> dict[str, Any]:
    found: dict[str, dict[str, str | int]] = {domain: {} for domain in domains}
    for qualified, value in values:
        domain, _, name = qualified.rpartition("/")
        plain = _number(value) if isinstance(value, Version) else value
        found.setdefault(domain or DRIVER, {})[name] = plain
    return found


def _number(version: Version) -> int:
    return (version.major * _PART + version.minor) * _PART + version.patch


def _semver(text: str, normalize: bool = False) -> int:
    if not (version := Version.parse(text.removeprefix("v") if normalize else text)):
        raise ValueError(f"{text} is no version")
    return _number(version)


@lru_cache(maxsize=1024)
def _compiled(expression: str) -> Any:
    return _environment().compile(expression)


@cache
def _environment() -> Any:
    # Not at the top: the library takes 60 MB, and most clusters have no claim.
    from cel_expr_python import cel
    from cel_expr_python.ext import ext_bindings, ext_lists, ext_optional, ext_strings

    number, text, truth = cel.Type.INT, cel.Type.STRING, cel.Type.BOOL
    makers: list[tuple[str, list[Any], Callable[..., int]]] = [
        ("quantity", [text], lambda quantity: amounts({"": quantity})[""]),
        ("semver", [text], _semver),
        ("semver", [text, truth], _semver),
    ]
    methods: list[tuple[str, int, Any, Callable[..., int]]] = [
        ("compareTo", 2, number, lambda a, b: (a > b) - (a < b)),
        ("isGreaterThan", 2, truth, lambda a, b: a > b),
        ("isLessThan", 2, truth, lambda a, b: a < b),
        ("add", 2, number, lambda a, b: a + b),
        ("sub", 2, number, lambda a, b: a - b),
        ("asInteger", 1, number, lambda a: a),
        ("major", 1, number, lambda a: a // _PART // _PART),
        ("minor", 1, number, lambda a: a // _PART % _PART),
        ("patch", 1, number, lambda a: a % _PART),
    ]
    overloads: dict[str, list[Any]] = {}
    for name, parameters, maker in makers:
        overload = cel.Overload(f"{name}{len(parameters)}", number, parameters, False, maker)
        overloads.setdefault(name, []).append(overload)
    for name, arity, result, method in methods:
        overloads[name] = [cel.Overload(name, result, [number] * arity, True, method)]
    return cel.NewEnv(
        variables={"device": cel.Type.Map(text, cel.Type.DYN)},
        functions=[cel.FunctionDecl(name, each) for name, each in overloads.items()],
        extensions=[
            ext_bindings.ExtBindings(),
            ext_lists.ExtLists(),
            ext_optional.ExtOptional(),
            ext_strings.ExtStrings(),
        ],
    )
