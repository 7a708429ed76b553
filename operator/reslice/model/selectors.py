"""Label requirements, taints and tolerations, with the scheduler's meaning."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from reslice.model.records import Json

_INTEGER = re.compile(r"[+-]?[0-9]{1,63}")
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
"""A toleration takes no leading zero and no plus, unlike a label requirement."""


def _compares(left: str, operator: str, right: str, form: re.Pattern[str]) -> bool:
    """`Gt` or `Lt`. Neither holds unless both are integers of 64 bits."""
    if not all(form.fullmatch(text) and -(2**63) <= int(text) < 2**63 for text in (left, right)):
        return False
    return int(left) > int(right) if operator == "Gt" else int(left) < int(right)


class Requirement(NamedTuple):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def holds(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
            case "Gt" | "Lt" if value is not None and len(self.values) == 1:
                return _compares(value, self.operator, self.values[0], _INTEGER)
        return False


Selector = tuple[Requirement, ...]


def selects(selector: Selector, labels: Mapping[str, str]) -> bool:
    return all(requirement.holds(labels) for requirement in selector)


def selector_from(
    labels: Mapping[str, object] | None = None, expressions: Iterable[Json] | None = None
) -> Selector:
    requirements = (
        [Requirement(k, "In", (str(labels[k]),)) for k in sorted(labels)] if labels else []
    )
    for expression in expressions or ():
        values = tuple(map(str, expression.get("values") or ()))
        requirements.append(Requirement(expression["key"], expression["operator"], values))
    return tuple(requirements)


def labels_of(metadata: Json) -> dict[str, str]:
    """In a file typed by hand, a value may be a number."""
    labels = metadata.get("labels")
    return {key: str(value) for key, value in labels.items()} if labels else {}


class NodeTerm(NamedTuple):
    """One alternative of a required node affinity."""

    labels: Selector
    fields: Selector


def node_terms(required: Json | None) -> tuple[NodeTerm, ...] | None:
    """None puts no limit on the node, whereas no term at all matches none."""
    if required is None:
        return None
    return tuple(
        NodeTerm(
            selector_from(expressions=term.get("matchExpressions")),
            selector_from(expressions=term.get("matchFields")),
        )
        for term in required.get("nodeSelectorTerms") or ()
    )


class Peers(NamedTuple):
    """The pods that an affinity term or a spread constraint is about."""

    selector: Selector
    namespaces: tuple[str, ...]
    namespace_selector: Selector | None = None

    def include(
        self, labels: Mapping[str, str], namespace: str, namespace_labels: Mapping[str, str]
    ) -> bool:
        return (
            namespace in self.namespaces
            or (
                self.namespace_selector is not None
                and selects(self.namespace_selector, namespace_labels)
            )
        ) and selects(self.selector, labels)


NOBODY = Peers((), ())


class Taint(NamedTuple):
    key: str
    value: str
    effect: str


class Toleration(NamedTuple):
    key: str
    operator: str
    value: str
    effect: str

    def tolerates(self, taint: Taint) -> bool:
        if self.effect not in ("", taint.effect) or self.key not in ("", taint.key):
            return False
        match self.operator:
            case "" | "Equal":
                return self.value == taint.value
            case "Gt" | "Lt":
                return _compares(taint.value, self.operator, self.value, _PLAIN_INTEGER)
        return self.operator == "Exists"
