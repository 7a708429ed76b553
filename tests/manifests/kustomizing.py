"""Renders a copy of the manifests, edited as their user would."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import yaml

from reslice.model.records import Json
from reslice.sandbox.binaries import kubernetes_binaries
from tools import ROOT

MANIFESTS = ROOT / "manifests"
_SORTED_BY = {"env": "name", "volumes": "name", "volumeMounts": "mountPath"}


@contextmanager
def copy_of_manifests() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        yield shutil.copytree(MANIFESTS, Path(scratch, "manifests"))


def kustomized(folder: Path, overlay: str, components: Sequence[str]) -> list[Json]:
    file = folder / "kustomization.yaml"
    resource = overlay if (folder / overlay).is_dir() else f"overlays/{overlay}"
    chosen = {"resources": [resource], "components": list(components)}
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | chosen))
    text = subprocess.check_output([kubernetes_binaries() / "kubectl", "kustomize", folder])
    return in_order(map(_as_written, yaml.load_all(text, yaml.CSafeLoader)))


def _as_written(value, key=None):
    """kustomize puts blank lines around the indented lines of a folded CEL expression."""
    if isinstance(value, dict):
        return {key: _as_written(inner, key) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_as_written, value))
    return value.replace("\n\n", "\n") if key == "expression" else value


def in_order(objects: Iterable[Json]) -> list[Json]:
    """Sorted for comparison: a kustomize patch moves what it touches to the front of its list."""
    ordered = sorted(filter(None, objects), key=lambda it: (it["kind"], it["metadata"]["name"]))
    for body in ordered:
        if pod := body.get("spec", {}).get("template", {}).get("spec"):
            for holder in (pod, *pod["containers"]):
                for field in _SORTED_BY.keys() & holder.keys():
                    if "$(" not in str(holder[field]):  # A variable sees only earlier ones.
                        holder[field].sort(key=lambda item, by=_SORTED_BY[field]: item[by])
    return ordered
