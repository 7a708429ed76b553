"""The simulated hardware, from the names that people type."""

import difflib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from reslice.model.families import Family, families, family_of, model_key
from reslice.model.layouts import Grid, Layout
from reslice.model.text import counted, listed, quoted
from reslice.model.traces import known_profile
from reslice.planning.bitsets import NodeMask

_ITEM = re.compile(r"(?:([0-9]{1,3}) *[x*] *)?(.*?)(?: *[:=x*] *([0-9]{1,3}))?", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Fleet:
    nodes: NodeMask
    gpus_per_node: int
    model: str
    grid: Grid


def fleet_of(nodes: NodeMask, gpus_per_node: int, model: str) -> Fleet:
    """A short name such as H100-80GB will do where all that it may mean are carved alike."""
    exact = family_of(model)
    matches = [exact] if exact else [family for family in families() if _is_short(model, family)]
    if not matches:
        raise ValueError(
            f"no GPU model is called {quoted(model)}; try {listed(_nearest(model), 30)}"
        )
    if len(set(map(_shapes, matches))) > 1:
        names = listed(family.family for family in matches)
        raise ValueError(
            f"{quoted(model)} may mean GPUs with different profiles; choose from {names}"
        )
    if not matches[0].profiles:
        raise ValueError(f"the profiles of the {matches[0].family} are not known")
    name = matches[0].family if len(matches) == 1 else "-".join(_words(model)).upper()
    return Fleet(nodes, gpus_per_node, name, matches[0].grid)


def _words(name: str) -> list[str]:
    return [word for word in re.findall(r"[a-z0-9]+", name.lower()) if word != "nvidia"]


def _is_short(name: str, family: Family) -> bool:
    words, spellings = _words(name), [_words(full) for full in (family.family, *family.models)]
    known = {word for spelling in spellings for word in spelling}
    return any(words[:1] == spelling[:1] for spelling in spellings) and known.issuperset(words)


def _shapes(family: Family) -> tuple[object, ...]:
    return tuple((p.name, p.size, p.starts, p.limit) for p in family.profiles)


def _nearest(name: str) -> list[str]:
    names = {
        model_key(n): f.family for f in families() if f.profiles for n in (f.family, *f.models)
    }
    keys = difflib.get_close_matches(model_key(name[:80]), names, n=5, cutoff=0.5)
    return list(dict.fromkeys(names[key] for key in keys or names))


def static_layouts(texts: Sequence[str], fleet: Fleet) -> tuple[Layout, ...]:
    """One layout for each GPU of a node: the named ones in turn."""
    if len(texts) > fleet.gpus_per_node:
        gpus = counted(fleet.gpus_per_node, "GPU")
        raise ValueError(f"{len(texts)} layouts are named, but a node has only {gpus}")
    layouts = [_layout(text, fleet) for text in texts]
    return tuple(layouts[gpu % len(layouts)] for gpu in range(fleet.gpus_per_node))


def _layout(text: str, fleet: Fleet) -> Layout:
    counts: Counter[str] = Counter()
    for item in text.strip("{} ").split(","):
        if item.strip() and (match := _ITEM.fullmatch(item.strip())):
            count = int(match[1] or 1) * int(match[3] or 1)
            counts[known_profile(match[2], fleet.grid.by_name)] += count
    if not counts.total():
        raise ValueError(f"{quoted(text)} names no slice; write one such as 3g.40gb,2g.20gb:2")
    # One slice more than a GPU has slots is enough to show that they do not fit.
    profiles = sorted(islice(counts.elements(), fleet.grid.width + 1), reverse=True)
    layout = next(fleet.grid.arrangements(tuple(profiles)), None)
    if layout is None:
        raise ValueError(
            f"{quoted(text)} does not fit on one {fleet.model}; "
            "name fewer slices, and repeat the option for another GPU"
        )
    return layout
