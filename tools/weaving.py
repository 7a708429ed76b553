"""Weaves several versions of a YAML text into one Go template that gives each of them back."""

from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from itertools import combinations, groupby

Choice = frozenset[str]
"""The template expressions that are true."""
_Line = tuple[str, ...]
"""A line's parents, and then the line. Equal text under another key is another line."""


def woven(versions: Mapping[Choice, str]) -> str:
    """Lines that only some versions have go inside an `if`."""
    merged: list[tuple[_Line, frozenset[Choice]]] = []
    for text in dict.fromkeys(versions.values()):
        choices = frozenset(choice for choice in versions if versions[choice] == text)
        merged = _merged(merged, _nested(text), choices)
    lines = []
    for choices, run in groupby(merged, key=lambda pair: pair[1]):
        block = [line[-1].replace("{{", '{{ "{{" }}') for line, _ in run]
        if choices != versions.keys():
            block = ["{{- if " + _condition(choices, list(versions)) + " }}", *block, "{{- end }}"]
        lines += block
    return "".join(f"{line}\n" for line in lines)


def _nested(text: str) -> list[_Line]:
    def depth(line: str) -> float:
        # The items of a list are not indented below its key.
        return len(line) - len(line.lstrip()) + line.lstrip().startswith("- ") / 2

    lines: list[_Line] = []
    for line in text.splitlines():
        above = lines[-1] if lines else ()
        lines.append((*(parent for parent in above if depth(parent) < depth(line)), line))
    return lines


def _merged(
    known: Sequence[tuple[_Line, frozenset[Choice]]],
    lines: Sequence[_Line],
    choices: frozenset[Choice],
) -> list[tuple[_Line, frozenset[Choice]]]:
    merged = []
    matcher = SequenceMatcher(a=[line for line, _ in known], b=lines, autojunk=False)
    for kind, start, end, new_start, new_end in matcher.get_opcodes():
        if kind == "equal":
            merged += [(line, others | choices) for line, others in known[start:end]]
        else:
            merged += [*known[start:end], *((line, choices) for line in lines[new_start:new_end])]
    return merged


def _condition(wanted: frozenset[Choice], choices: Sequence[Choice]) -> str:
    """A short expression that is true for exactly the wanted choices."""
    tests = sorted(frozenset().union(*choices))
    holds = {test: {choice for choice in choices if test in choice} for test in tests}
    holds |= {f"(not {test})": set(choices) - holds[test] for test in tests}
    terms, left = [], set(wanted)
    for size in range(1, len(tests) + 1):
        for term in combinations(holds, size):
            covered = set.intersection(*(holds[test] for test in term))
            if covered <= wanted and covered & left:
                terms.append(_joined("and", term))
                left -= covered
        if not left:
            break
    return _joined("or", terms)


def _joined(operator: str, operands: Sequence[str]) -> str:
    return operands[0] if len(operands) == 1 else f"({operator} {' '.join(operands)})"
