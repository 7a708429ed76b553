"""The files of `manifests/dra/` that follow from the default install and from `geometries/`."""

import copy
from pathlib import Path

import yaml

from reslice.model.dra.classes import nvidia_classes, profile_class
from reslice.model.families import families
from reslice.model.names import BACKEND_LABEL
from reslice.model.records import Json
from tools import ROOT

_TERMS = "affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms"
_REGISTRY = "/var/lib/kubelet/plugins_registry"


def dra_files() -> dict[Path, str]:
    folder = ROOT / "manifests/dra"
    base = yaml.safe_load((ROOT / "manifests/base/agent.yaml").read_text())
    profiles = sorted({profile.name for family in families() for profile in family.profiles})
    classes = [*nvidia_classes(), *map(profile_class, profiles)]
    return {
        folder / "agent.yaml": _file("base/agent.yaml", [_dra_agent(base)]),
        folder / "other-agent.yaml": _file("base/agent.yaml", [_keeping_off(base)]),
        folder / "classes.yaml": _file("geometries/", classes),
    }


def _dra_agent(base: Json) -> Json:
    agent = copy.deepcopy(base)
    agent["metadata"]["name"] += "-dra"
    pod, chosen = agent["spec"]["template"]["spec"], {BACKEND_LABEL: "dra"}
    agent["spec"]["selector"]["matchLabels"] |= chosen
    agent["spec"]["template"]["metadata"]["labels"] |= chosen
    pod["nodeSelector"] = chosen
    (container,) = pod["containers"]
    container["env"].append({"name": "RESLICE_BACKEND", "value": "dra"})
    container["volumeMounts"].append({"name": "plugins-registry", "mountPath": _REGISTRY})
    path = {"path": _REGISTRY, "type": "Directory"}
    pod["volumes"].append({"name": "plugins-registry", "hostPath": path})
    return agent


def _keeping_off(base: Json) -> list[Json]:
    """Returns a JSON patch that keeps the device plugin's agent off the labelled nodes."""
    terms = base["spec"]["template"]["spec"]
    for key in _TERMS.split("/"):
        terms = terms[key]
    return [
        {
            "op": "add",
            "path": f"/spec/template/spec/{_TERMS}/{at}/matchExpressions/-",
            "value": {"key": BACKEND_LABEL, "operator": "NotIn", "values": ["dra"]},
        }
        for at in range(len(terms))
    ]


def _file(source: str, documents: list[Json] | list[list[Json]]) -> str:
    header = f"# Generated from {source} by `make generate`.\n"
    return header + yaml.safe_dump_all(documents, sort_keys=False, width=200)
