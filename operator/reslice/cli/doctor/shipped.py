"""Reads this release's own CRDs and manifests, which a cluster is compared with."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

import yaml

from reslice.cli.doctor.facts import Right, Shipped
from reslice.model.data import data_folder
from reslice.model.records import Json


def read_shipped() -> Shipped:
    crds, manifests = data_folder("crds"), data_folder("manifests")
    rbac = [raw for part in ("base", "webhook") for raw in _objects(manifests / part / "rbac.yaml")]
    rights: dict[str, list[Right]] = {}
    for account, right in _granted(rbac):
        rights.setdefault(account, []).append(right)
    definitions = (raw for path in sorted(crds.glob("*.yaml")) for raw in _objects(path))
    return Shipped(
        str(crds),
        str(manifests),
        {
            raw["spec"]["names"]["plural"]: raw
            for raw in definitions
            if raw["kind"] == "CustomResourceDefinition"
        },
        rights,
    )


def _objects(path: Path) -> list[Json]:
    return list(filter(None, yaml.load_all(path.read_bytes(), yaml.CSafeLoader)))


def _granted(objects: list[Json]) -> Iterator[tuple[str, Right]]:
    rules = {(raw["kind"], raw["metadata"]["name"]): raw.get("rules") for raw in objects}
    for binding in (raw for raw in objects if "roleRef" in raw):
        role, namespace = binding["roleRef"], binding["metadata"].get("namespace", "")
        for subject, rule in product(binding["subjects"], rules[role["kind"], role["name"]] or ()):
            names = rule.get("resourceNames", [""])
            parts = product(rule["verbs"], rule["apiGroups"], rule["resources"], [namespace], names)
            yield from ((subject["name"], Right(*part)) for part in parts)
