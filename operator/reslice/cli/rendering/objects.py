"""YAML in which every string is still one when kubectl has read it."""

import json
import re
from collections.abc import Sequence

import yaml

from reslice.model.records import Json

_PLAIN = re.compile(r"[A-Za-z][-\w./ ]+|\d+g\.\d+gb[-+.\w]*", re.ASCII)
"""PyYAML would leave y, n, 1e3 and 0o7 bare, which kubectl takes for booleans and numbers."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _string(dumper: _Dumper, text: str) -> yaml.Node:
    style = "|" if "\n" in text else None if _PLAIN.fullmatch(text) else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _string)


def yaml_text(value: object) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=2**16)


def as_yaml(objects: Sequence[Json]) -> str:
    return "---\n".join(yaml.dump(raw, Dumper=_Dumper, sort_keys=False) for raw in objects)


def as_json(objects: Sequence[Json]) -> str:
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}) + "\n"
