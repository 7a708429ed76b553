"""One GPU's instances as text: `1g.10gb@0,3g.40gb@4`, or with labels, `3g.40gb@4=free`."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from reslice.model.hardware import MAX_SLOTS
from reslice.model.layouts import WHOLE, Instance, Layout, in_order
from reslice.model.text import printable, quoted


def encode_layout(layout: Iterable[Instance]) -> str:
    return ",".join(map(str, in_order(layout)))


@lru_cache(maxsize=1 << 14)
def decode_layout(text: str) -> Layout:
    return frozenset(_instances(_items(text)))


def encode_labelled(labels: Mapping[Instance, object]) -> str:
    return ",".join(f"{instance}={labels[instance]}" for instance in in_order(labels))


def decode_labelled(text: str) -> dict[Instance, str]:
    pairs = [item.partition("=") for item in _items(text)]
    for instance, _, label in pairs:
        if not label.strip():
            raise ValueError(f"{quoted(instance)} lacks its state, as in 3g.40gb@4=free")
    instances = _instances([instance for instance, _, _ in pairs])
    return dict(zip(instances, (printable(label.strip()) for _, _, label in pairs), strict=True))


def _items(text: str) -> list[str]:
    items = [item for item in text.split(",") if item.strip()]
    if len(items) > MAX_SLOTS or (text.strip() and not items):
        raise ValueError(f"{quoted(text)} is not a list of up to {MAX_SLOTS} instances")
    return items


def _instances(texts: list[str]) -> list[Instance]:
    instances = [Instance.parse(text) for text in texts]
    if len(set(instances)) < len(instances):
        raise ValueError("an instance is listed twice")
    if WHOLE in instances and len(instances) > 1:
        raise ValueError("a whole GPU has no other instances")
    return instances
