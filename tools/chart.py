"""Derives the Helm chart's templates from what kustomize makes of each choice of options."""

import tomllib
from collections import defaultdict
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import Any

import yaml

from reslice.model.names import GEOMETRY_CONFIGMAP
from reslice.model.records import Json
from tools import ROOT
from tools.kustomizing import MANIFESTS, copy_of_manifests, kustomized
from tools.weaving import Choice, woven

CHART = MANIFESTS / "chart"
# The overlay and the components, in the order that kustomize needs, and when the chart has them.
_OPTIONS = {
    "gpu-operator": '(eq .Values.driver.source "gpu-operator")',
    "driver-root": ".Values.driver.root",
    "spare-agent": ".Values.agent.spare",
    "webhook": ".Values.webhook.enabled",
    "webhook/cert-manager": ".Values.webhook.certManager",
    "monitoring": ".Values.monitoring.enabled",
}
# The examples in the components kubelet-dir and driver-root, and what the chart has instead.
_PATHS = {
    "path: /var/lib/k0s/kubelet/pod-resources": (
        'print .Values.kubelet.dir "/pod-resources" | clean'
    ),
    "path: /var/lib/kubelet/device-plugins": ".Values.kubelet.devicePluginsDir | clean",
    "path: /opt/gpu": ".Values.driver.root | clean | dir",
    "value: /opt/gpu/driver": ".Values.driver.root | clean",
    "value: /driver-parent/driver": '.Values.driver.root | base | print "/driver-parent/"',
}
_HEADER = "Generated from the kustomize manifests by `make generate`."


def chart_files(crds: str) -> dict[Path, str]:
    versions: dict[tuple[str, str], dict[Choice, str]] = {}
    rendered = {
        frozenset(_OPTIONS[name] for name in choice): objects
        for choice, objects in kustomized_choices(crds).items()
    }
    for choice, objects in rendered.items():
        for body in objects:
            key = body["kind"], body["metadata"]["name"]
            text = yaml.dump(_names_first(body), Dumper=_Dumper, sort_keys=False, width=100)
            versions.setdefault(key, dict.fromkeys(rendered, ""))[choice] = f"---\n{text}"
    files: dict[Path, str] = defaultdict(lambda: "{{- /* " + _HEADER + " */}}\n")
    for (kind, name), texts in sorted(versions.items()):
        files[CHART / f"templates/{kind.lower()}.yaml"] += _template(kind, name, woven(texts))
    return {CHART / "Chart.yaml": _description(), **files}


@cache
def kustomized_choices(crds: str) -> dict[tuple[str, ...], list[Json]]:
    """The objects for each valid set of options. `crds` replaces a copy that may be stale."""
    sizes = range(len(_OPTIONS) + 1)
    with copy_of_manifests() as folder:
        (folder / "base/crds.yaml").write_text(crds)
        return {
            choice: kustomized(
                folder,
                "gpu-operator" if "gpu-operator" in choice else "host-driver",
                ["kubelet-dir", *(name for name in choice if name != "gpu-operator")],
            )
            for size in sizes
            for choice in combinations(_OPTIONS, size)
            if "webhook" in choice or "webhook/cert-manager" not in choice
        }


def _template(kind: str, name: str, text: str) -> str:
    """Adds the chart's values that are more than on or off."""
    if kind == "DaemonSet":
        for line, expression in _PATHS.items():
            key = line.partition(":")[0]
            text = text.replace(f" {line}\n", f" {key}: {{{{ {expression} | quote }}}}\n")
    if kind in ("DaemonSet", "Deployment"):
        return (
            f'{{{{- define "{name}" }}}}\n{text}{{{{- end }}}}\n'
            f'{{{{- include "reslice.workload" (list . "{name}") }}}}\n'
        )
    if kind == "Namespace":
        return "{{- if .Values.createNamespace }}\n" + text + "{{- end }}\n"
    if (kind, name) == ("ConfigMap", GEOMETRY_CONFIGMAP):
        return text + "{{- with .Values.geometries }}\ndata: {{ toJson . }}\n{{- end }}\n"
    return text


def _description() -> str:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    chart = {
        "apiVersion": "v2",
        "name": project["name"],
        "description": project["description"],
        "version": project["version"],
        "appVersion": project["version"],
        "kubeVersion": ">=1.30.0-0",
    }
    return f"# {_HEADER}\n" + yaml.safe_dump(chart, sort_keys=False, width=200)


def _names_first(value: Any) -> Any:
    """With `name` first, each list item starts with a line of its own for `woven` to match."""
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: key != "name")
        return {key: _names_first(value[key]) for key in keys}
    return [_names_first(item) for item in value] if isinstance(value, list) else value


class _Dumper(yaml.CSafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, "|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)
