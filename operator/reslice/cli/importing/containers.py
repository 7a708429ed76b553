"""Where NVIDIA's plugin gets its settings, besides its config: containers and Helm values."""

import re
from collections.abc import Iterator
from typing import Any

from reslice.cli.importing.settings import Setting, is_the_plugins
from reslice.model.records import Json

_PROGRAMS = re.compile(
    r"(?:^|[\s/])(nvidia-device-plugin|config-manager|gpu-feature-discovery|mps-control-daemon)"
    r"(?:\s|$)"
)
"""The plugin's image holds all four."""
_FLAG = re.compile(r"""(?<!\S)(--?[a-z][-\w]+)(?:(?:=|\s+(?!-))("[^"]*"|'[^']*'|[^\s;]*))?""")
_MAY_REPEAT = ("deviceliststrategy", "imexchannelids", "cdifeatureflags", "cdidisablehooks")
_OF_THE_POD = frozenset(
    {
        *("affinity", "allowDefaultNamespace", "enabled", "enableHostNetwork", "fullnameOverride"),
        *("global", "hostNetwork", "image", "imagePullPolicy", "imagePullSecrets", "nameOverride"),
        *("namespaceOverride", "nodeSelector", "podAnnotations", "podSecurityContext"),
        *("priorityClassName", "repository", "resources", "runtimeClassName", "securityContext"),
        *("selectorLabelsOverride", "tolerations", "updateStrategy", "version"),
    }
)
"""Helm values that say how the plugin's pod runs, and not what it offers."""
_READ_APART = ("args", "command", "env", "envFrom", "config", "devicePlugin", "gfd", "nfd")
_ON_EVERY_GPU_NODE = ("nvidia.com/gpu.present", "nvidia.com/gpu.deploy.", "feature.node.kub")


def program_of(container: Json) -> str | None:
    """Which of the programs in the plugin's image a container runs."""
    if "image" not in container:
        return None
    if match := _PROGRAMS.search(" ".join(_words(container))):
        return match[1]
    is_named = container.get("name") in ("nvidia-device-plugin", "nvidia-device-plugin-ctr")
    # The GPU Operator's values name the image without a tag, also for GPU Feature Discovery.
    has_image = re.search("k8s-device-plugin[:@]", str(container["image"]))
    return "nvidia-device-plugin" if is_named or has_image else None


def of_container(container: Json) -> list[Setting]:
    """Its variables and then its flags, which prevail."""
    return [*_variables(container), *_flags(container)]


def of_values(values: Json) -> list[Setting]:
    """The fields of the plugin's own chart, or of the GPU Operator's `devicePlugin`."""
    fields = {k: v for k, v in values.items() if k not in _OF_THE_POD and k not in _READ_APART}
    config = values["config"] if isinstance(values.get("config"), dict) else {}
    fields["config"] = {"fallbackStrategies": config.get("fallbackStrategies")}
    return list(leaves(fields))


def leaves(fields: Json, path: str = "") -> Iterator[Setting]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{path}{key}.")
        elif value is not None:
            yield Setting.of(f"{path}{key}", value)


def are_values(value: Json) -> bool:
    """Whether these are the values of the plugin's own chart."""
    config = value.get("config")
    if "migStrategy" in value or (isinstance(config, dict) and "map" in config):
        return True
    plain = (key for key, inner in value.items() if not isinstance(inner, dict))
    return any(is_the_plugins(Setting(str(key), None)) for key in plain)


def narrowing_labels(spec: Json) -> list[str]:
    """The labels by which a pod's spec, or Helm values, keep the plugin off some GPU nodes."""
    selector = spec["nodeSelector"] if isinstance(spec.get("nodeSelector"), dict) else {}
    affinity = spec["affinity"] if isinstance(spec.get("affinity"), dict) else {}
    nodes = affinity["nodeAffinity"] if isinstance(affinity.get("nodeAffinity"), dict) else {}
    required = nodes.get("requiredDuringSchedulingIgnoredDuringExecution")
    keys = dict.fromkeys(map(str, (*selector, *_keys_in(required))))
    return [key for key in keys if not key.startswith(_ON_EVERY_GPU_NODE)]


def _keys_in(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from [value["key"]] if "key" in value else _keys_in(list(value.values()))
    elif isinstance(value, list):
        yield from (key for inner in value for key in _keys_in(inner))


def _variables(container: Json) -> Iterator[Setting]:
    env = container.get("env")
    if isinstance(env, dict):  # As in charts that wrap any image.
        env = [{"name": name, "value": value} for name, value in env.items()]
    for entry in env if isinstance(env, list) else ():
        if isinstance(entry, dict) and entry.get("valueFrom"):
            yield Setting(str(entry.get("name")), None)
        elif isinstance(entry, dict) and entry.get("value") is not None:
            yield Setting.of(str(entry.get("name")), entry["value"])


def _flags(container: Json) -> Iterator[Setting]:
    values: dict[str, list[str]] = {}
    for match in _FLAG.finditer(" ".join(_words(container))):
        values.setdefault(match[1], []).append(
            "true" if match[2] is None else match[2].strip("\"'")
        )
    for flag, texts in values.items():
        is_list = Setting(flag, None).key in _MAY_REPEAT
        # Kubernetes fills in $(NAME), and a shell $NAME.
        is_known = not any("$" in text for text in texts)
        yield Setting.of(flag, texts if is_list else texts[-1]) if is_known else Setting(flag, None)


def _words(container: Json) -> Iterator[str]:
    for field in ("command", "args"):
        words = container.get(field)
        yield from map(str, words if isinstance(words, list) else [words] if words else ())
