"""Derives the CRDs from their pydantic models."""

from typing import Any

from reslice.model.names import GROUP, POLICY_PLURAL, SHARING_PLURAL, VERSION
from reslice.model.policies import PartitionPolicy
from reslice.model.records import Json, Record
from reslice.model.sharing import SharingPolicy

# Deleting a CRD deletes the user's policies.
_KEPT = {
    "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
    "helm.sh/resource-policy": "keep",
    "kustomize.toolkit.fluxcd.io/prune": "disabled",
}


def _condition(kind: str, field: str) -> str:
    return f'.status.conditions[?(@.type=="{kind}")].{field}'


def _column(name: str, kind: str, path: str, wide: bool = False) -> Json:
    return {"name": name, "type": kind, "jsonPath": path} | ({"priority": 1} if wide else {})


_LAST_COLUMNS = (
    ("Ready", "string", _condition("Ready", "status")),
    ("Reason", "string", _condition("Ready", "reason")),
    ("Age", "date", ".metadata.creationTimestamp"),
    ("Message", "string", _condition("Ready", "message"), True),
)


def partition_crd() -> Json:
    columns = [
        _column("Nodes", "integer", ".status.nodes"),
        _column("GPUs", "integer", ".status.gpus"),
        _column("MIG-Mode", "string", ".spec.migMode"),
        _column("Dry-Run", "boolean", ".spec.dryRun"),
    ]
    return _crd(PartitionPolicy, POLICY_PLURAL, columns)


def sharing_crd() -> Json:
    columns = [
        _column("Resource", "string", ".spec.resourceName"),
        _column("Replicas", "integer", ".spec.replicas"),
        _column("Share-MiB", "integer", ".spec.shareMiB"),
        _column("Placement", "string", ".spec.placement", wide=True),
        _column("Enforcement", "string", ".spec.enforcement", wide=True),
        _column("Nodes", "integer", ".status.nodes"),
        _column("Devices", "integer", ".status.devices"),
        _column("Shares", "integer", ".status.shares"),
    ]
    return _crd(SharingPolicy, SHARING_PLURAL, columns)


def _crd(model: type[Record], plural: str, columns: list[Json]) -> Json:
    source = model.model_json_schema()
    schema = _structural(source, source["$defs"])
    if not model.model_fields["spec"].is_required():
        schema["properties"]["spec"]["default"] = {}
    columns = [*columns, *(_column(*column) for column in _LAST_COLUMNS)]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{GROUP}", "annotations": _KEPT},
        "spec": {
            "group": GROUP,
            "scope": "Cluster",
            "names": {
                "kind": model.__name__,
                "plural": plural,
                "singular": model.__name__.lower(),
                "categories": ["reslice"],
            },
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}},
                    "additionalPrinterColumns": columns,
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


def _structural(schema: Json, definitions: Json) -> Json:
    """Reduce JSON Schema to what the API server accepts: no references, unions or titles."""
    rest = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf")}
    if "$ref" in schema:
        return _structural(definitions[schema["$ref"].rpartition("/")[2]] | rest, definitions)
    if "anyOf" in schema:
        (present,) = (option for option in schema["anyOf"] if option != {"type": "null"})
        return _structural(present | rest, definitions)
    result: Json = {}
    for key, value in sorted(rest.items(), key=lambda item: item[0] != "description"):
        match key:
            case "title" | "$defs":
                pass
            case "default" if not _is_choice(value):
                pass
            case "description":
                result[key] = " ".join(value.split())
            case "exclusiveMaximum":
                result["maximum"] = value - 1
            case "properties":
                result[key] = {name: _structural(v, definitions) for name, v in value.items()}
            case "items" | "additionalProperties":
                result[key] = _structural(value, definitions)
            case _:
                result[key] = value
    return result


def _is_choice(default: Any) -> bool:
    """Empty defaults would only clutter every stored policy."""
    return isinstance(default, bool) or (isinstance(default, str | int) and bool(default))
