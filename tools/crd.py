"""Derives the PartitionPolicy CRD from its pydantic model."""

from typing import Any

from reslice.model.names import GROUP, POLICY_KIND, POLICY_PLURAL, VERSION
from reslice.model.policies import PartitionPolicy
from reslice.model.records import Json


def _condition(kind: str, field: str) -> str:
    return f'.status.conditions[?(@.type=="{kind}")].{field}'


_COLUMNS = [
    {"name": "Nodes", "type": "integer", "jsonPath": ".status.nodes"},
    {"name": "GPUs", "type": "integer", "jsonPath": ".status.gpus"},
    {"name": "MIG-Mode", "type": "string", "jsonPath": ".spec.migMode"},
    {"name": "Dry-Run", "type": "boolean", "jsonPath": ".spec.dryRun"},
    {"name": "Ready", "type": "string", "jsonPath": _condition("Ready", "status")},
    {"name": "Reason", "type": "string", "jsonPath": _condition("Ready", "reason")},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
    {
        "name": "Message",
        "type": "string",
        "jsonPath": _condition("Ready", "message"),
        "priority": 1,
    },
]


def crd() -> Json:
    source = PartitionPolicy.model_json_schema()
    schema = _structural(source, source["$defs"])
    schema["properties"]["spec"]["default"] = {}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{POLICY_PLURAL}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Cluster",
            "names": {
                "kind": POLICY_KIND,
                "plural": POLICY_PLURAL,
                "singular": POLICY_KIND.lower(),
                "categories": ["reslice"],
            },
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}},
                    "additionalPrinterColumns": _COLUMNS,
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
    return isinstance(default, bool) or (isinstance(default, str) and default != "")
