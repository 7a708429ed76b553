"""The check that the API server would have made of a saved or typed object.

It covers the fields that decisions read. It drops nulls and gives each value its type.
"""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from pydantic_core import PydanticOmit, SchemaValidator, ValidationError, core_schema

from reslice.model.records import Json
from reslice.model.text import quoted

_BRANCH = "|"
"""Stands for a union in an error's path, and is left out of the message."""


@dataclass(frozen=True)
class _Is:
    """A value with a schema of its own. Other shapes are dicts, and lists of one shape."""

    schema: core_schema.CoreSchema


def _either(first: core_schema.CoreSchema, rescue: Any) -> core_schema.CoreSchema:
    second = core_schema.no_info_plain_validator_function(rescue)
    return core_schema.union_schema([(first, _BRANCH), (second, _BRANCH)], mode="left_to_right")


def _omit(_: object) -> None:
    raise PydanticOmit


def _omit_null(value: object) -> None:
    raise PydanticOmit if value is None else ValueError


def _as_text(value: object) -> str:
    if value is not None and not isinstance(value, bool):
        raise ValueError
    return "" if value is None else json.dumps(value)


@lru_cache(maxsize=1 << 14)
def _with_zone(text: str) -> str:
    """A time with no zone would make the plan depend on where it is run."""
    moment = datetime.fromisoformat(text)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).isoformat()


def _expecting(what: str, schema: core_schema.CoreSchema) -> _Is:
    return _Is(core_schema.custom_error_schema(schema, "expected", custom_error_message=what))


def _schema(shape: Any) -> core_schema.CoreSchema:
    """A key that ends in `!` is required."""
    if isinstance(shape, _Is):
        return shape.schema
    if isinstance(shape, list):
        return core_schema.list_schema(_schema(shape[0]), fail_fast=True)
    fields = {
        key.rstrip("!"): core_schema.typed_dict_field(
            _schema(inner) if key.endswith("!") else _either(_schema(inner), _omit_null),
            required=key.endswith("!"),
        )
        for key, inner in shape.items()
    }
    return core_schema.typed_dict_schema(fields, extra_behavior="allow")


def _one_of(*choices: str) -> _Is:
    return _expecting(" or ".join(filter(None, choices)), core_schema.literal_schema(list(choices)))


_TEXT = _Is(core_schema.str_schema())
_NAME = _expecting("a name without spaces", core_schema.str_schema(pattern=r"^\S{1,253}$"))
_INT = _expecting("a whole number of 32 bits", core_schema.int_schema(ge=-(2**31), lt=2**31))
_BOOL = _expecting("true or false", core_schema.bool_schema())
_TIME = _expecting(
    "a time such as 2025-01-31T12:00:00Z",
    core_schema.no_info_after_validator_function(
        _with_zone, core_schema.str_schema(pattern="^[12]")
    ),
)
_VALUE = _Is(_either(_TEXT.schema, _as_text))
_LABELS = _Is(core_schema.dict_schema(values_schema=_VALUE.schema))
_QUANTITY = _expecting(
    "a quantity such as 2, 500m or 4Gi",
    core_schema.str_schema(
        pattern=r"^\+?[0-9.]{1,40}([eE][+-]?[0-9]{1,4}|[KMGTPE]i|[numkMGTPE])?$"
    ),
)
_QUANTITIES = _Is(core_schema.dict_schema(values_schema=_QUANTITY.schema))

_METADATA = {
    "name": _NAME,
    "generateName": _NAME,
    "namespace": _TEXT,
    "uid": _TEXT,
    "resourceVersion": _TEXT,
    "labels": _LABELS,
    "annotations": _LABELS,
    "creationTimestamp": _TIME,
    "deletionTimestamp": _TIME,
    "generation": _INT,
    "ownerReferences": [{"kind": _TEXT, "uid": _TEXT, "controller": _BOOL}],
}
_CONDITION = {
    "type!": _TEXT,
    "status": _VALUE,
    "reason": _TEXT,
    "lastHeartbeatTime": _TIME,
    "lastTransitionTime": _TIME,
}
_OPERATOR = _one_of("In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt")
_EXPRESSIONS = [{"key!": _TEXT, "operator!": _OPERATOR, "values": [_VALUE]}]
_SELECTOR = {"matchLabels": _LABELS, "matchExpressions": _EXPRESSIONS}
_NODE_TERMS = {
    "nodeSelectorTerms": [{"matchExpressions": _EXPRESSIONS, "matchFields": _EXPRESSIONS}]
}
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_POD_TERM = {
    "topologyKey!": _TEXT,
    "labelSelector": _SELECTOR,
    "namespaceSelector": _SELECTOR,
    "namespaces": [_TEXT],
    "matchLabelKeys": [_TEXT],
    "mismatchLabelKeys": [_TEXT],
}
_RESOURCES = {"limits": _QUANTITIES, "requests": _QUANTITIES}
_CONTAINER = {
    "resources": _RESOURCES,
    "restartPolicy": _TEXT,
    "ports": [{"containerPort": _INT, "hostPort": _INT, "hostIP": _TEXT, "protocol": _TEXT}],
}
_GRANTED = {"resources": _RESOURCES, "allocatedResources": _QUANTITIES}
_CONTAINER_STATUSES = _Is(_either(_schema([{"name": _TEXT, **_GRANTED}]), _omit))
"""Left out if malformed: the pod then counts as its spec says."""
_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
_PREEMPTION = _one_of("PreemptLowerPriority", "Never")
_POD_SPEC = {
    "containers!": [_CONTAINER],
    "initContainers": [_CONTAINER],
    "resources": _RESOURCES,
    "overhead": _QUANTITIES,
    "nodeName": _TEXT,
    "nodeSelector": _LABELS,
    "schedulingGates": [{}],
    "schedulerName": _TEXT,
    "activeDeadlineSeconds": _INT,
    "priority": _INT,
    "priorityClassName": _TEXT,
    "preemptionPolicy": _PREEMPTION,
    "restartPolicy": _TEXT,
    "hostNetwork": _BOOL,
    "affinity": {
        "nodeAffinity": {_REQUIRED: _NODE_TERMS},
        "podAffinity": {_REQUIRED: [_POD_TERM]},
        "podAntiAffinity": {_REQUIRED: [_POD_TERM]},
    },
    "tolerations": [
        {"key": _TEXT, "operator": _TEXT, "value": _VALUE, "effect": _one_of("", *_EFFECTS)}
    ],
    "topologySpreadConstraints": [
        {
            **_POD_TERM,
            "maxSkew!": _INT,
            "minDomains": _INT,
            "whenUnsatisfiable!": _one_of("DoNotSchedule", "ScheduleAnyway"),
            "nodeAffinityPolicy": _TEXT,
            "nodeTaintsPolicy": _TEXT,
        }
    ],
    "volumes": [{"name!": _TEXT, "persistentVolumeClaim": {"claimName!": _TEXT}}],
}
_SHAPES: dict[str, Json] = {
    "Pod": {
        "spec!": _POD_SPEC,
        "status": {
            "phase": _TEXT,
            "startTime": _TIME,
            "nominatedNodeName": _TEXT,
            "containerStatuses": _CONTAINER_STATUSES,
            "initContainerStatuses": _CONTAINER_STATUSES,
            **_GRANTED,
            "conditions": [_CONDITION],
        },
    },
    "Node": {
        "spec": {
            "unschedulable": _BOOL,
            "taints": [{"key!": _TEXT, "value": _VALUE, "effect!": _one_of(*_EFFECTS)}],
        },
        "status": {"capacity": _QUANTITIES, "allocatable": _QUANTITIES, "conditions": [_CONDITION]},
    },
    "PartitionPolicy": {"spec": {"nodeSelector": _SELECTOR, "keepReady": {}, "gpus": [_INT]}},
    "SharingPolicy": {
        "spec!": {
            "nodeSelector": _SELECTOR,
            "devices": {"gpus": [_INT], "models": [_TEXT], "uuids": [_TEXT], "profiles": [_TEXT]},
            **dict.fromkeys(("replicas", "shareMiB", "reservedMiB", "gracePeriodSeconds"), _INT),
            **dict.fromkeys(("resourceName", "placement", "enforcement"), _TEXT),
            **dict.fromkeys(("allowSplitting", "allowOvercommit"), _BOOL),
        }
    },
    "ConfigMap": {"data": _LABELS, "binaryData": _LABELS},
    "PriorityClass": {"value!": _INT, "globalDefault": _BOOL, "preemptionPolicy": _PREEMPTION},
    "PodDisruptionBudget": {
        "spec": {"selector": _SELECTOR},
        "status": {"disruptionsAllowed": _INT, "observedGeneration": _INT},
    },
    "Namespace": {},
    "Event": {"lastTimestamp": _TIME},
    "PersistentVolumeClaim": {
        "spec": {"volumeName": _TEXT, "storageClassName": _TEXT, "accessModes": [_TEXT]},
        "status": {"phase": _TEXT},
    },
    "PersistentVolume": {"spec": {"nodeAffinity": {"required": _NODE_TERMS}}},
    "StorageClass": {"volumeBindingMode": _one_of("Immediate", "WaitForFirstConsumer")},
}
_VALIDATORS = {
    kind: SchemaValidator(_schema({"metadata!": _METADATA, **shape}))
    for kind, shape in _SHAPES.items()
}
_EXPECTED = {"dict_type": "a mapping", "list_type": "a list", "string_type": "text"}


def checked(kind: str, raw: Json) -> Json:
    try:
        clean: Json = _VALIDATORS[kind].validate_python(raw)
    except ValidationError as error:
        raise ValueError(_complaint(error)) from None
    return clean


def _complaint(error: ValidationError) -> str:
    first = error.errors(include_url=False)[0]
    steps = (f"[{s}]" if isinstance(s, int) else f".{s}" for s in first["loc"] if s != _BRANCH)
    place = "".join(steps).lstrip(".")
    if first["type"] == "missing":
        return f"{place} is missing"
    value = first["input"]
    if isinstance(value, dict | list):
        found = "a mapping" if isinstance(value, dict) else "a list"
    else:
        found = quoted(value) if isinstance(value, str) else json.dumps(value)
    return f"{place} should be {_EXPECTED.get(first['type'], first['msg'])}, not {found}"
