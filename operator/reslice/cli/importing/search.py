"""Finds the configs in a file, however they are wrapped."""

import re
from dataclasses import dataclass, field
from typing import Any

from reslice.cli.errors import InputError
from reslice.cli.importing import containers, parted, plugin
from reslice.cli.importing.settings import Setting, in_force, is_the_plugins, notes_on
from reslice.cli.inputs.files import texts_in
from reslice.cli.inputs.parsers import YamlParser
from reslice.cli.inputs.validation import ConfigMap, Node, checked
from reslice.cli.rendering.objects import yaml_text
from reslice.model.records import Json, cause_of
from reslice.model.tables import Table, parse_table
from reslice.model.text import listed, quoted

MAX_WRAPPINGS = 3
"""Of YAML in a string: Argo CD holds Helm values that hold a config."""

_HOLDS_YAML = re.compile(
    r'\b(mig-configs|allowedGeometries|migStrategy|timeSlicing|mps|flags|strategy|devicePlugin)"?:'
    r'|\b(device(List|ID)Strategy|compatWithCPUManager|(gds|mofed|gdrcopy)Enabled)"?:'
    r'|\bversion"?:\s*"?v1\b|^\s*- "?\dg\.\d+gb',
    re.MULTILINE,
)
_HOLDS_CONFIG = re.compile(
    r"^[- ]*(mig-configs|allowedGeometries|migStrategy|timeSlicing|mps):", re.MULTILINE
)
"""Other text that is no valid YAML may be a script or a template, and is passed over."""
_QUOTAS = ("ElasticQuota", "CompositeElasticQuota")
_FEATURES = {"gds": ("GDS_ENABLED", "MOFED_ENABLED"), "gdrcopy": ("GDRCOPY_ENABLED",)}
"""The variables that the GPU Operator gives the plugin for each."""


@dataclass
class Findings:
    tables: list[Table] = field(default_factory=list)
    """nos's."""
    layouts: dict[str, parted.Config] = field(default_factory=dict)
    plugins: dict[str, plugin.Config] = field(default_factory=dict)
    """By key. A bare file has the empty name."""
    has_plugin: bool = False
    """Its values, a ClusterPolicy or its DaemonSet were found, which need not hold a config."""
    default_plugin: str | None = None
    fallbacks: tuple[str, ...] = ("named", "single")
    """How the plugin picks a config where there is no default, as in its own chart."""
    layouts_configmap: str | None = None
    plugins_configmap: str | None = None
    """The two that the values or the ClusterPolicy refer to."""
    strategy: str | None = None
    """From Helm values or a ClusterPolicy, which outrank the plugin's config."""
    nodes: dict[str, dict[str, str]] = field(default_factory=dict)
    """Their labels."""
    notes: list[str] = field(default_factory=list)
    _seen: set[tuple[str, str]] = field(default_factory=set)

    def read(self, text: str, source: str) -> None:
        before = self._extent()
        try:
            # Copied from a web page, its spaces may be no-break ones.
            self._text(text.replace("\xa0", " "), "", 0)
        except ValueError as error:
            raise InputError(cause_of(error)) from None
        if "7g.79gb" in text and self.tables:
            self.notes.append("nos's 7g.79gb became 7g.80gb: pods ask for nvidia.com/mig-7g.80gb.")
        if self._extent() == before:
            if not text.strip():
                raise InputError("the file is empty")
            self.notes.append(f"{source} holds nothing to import, or nothing new.")

    def _extent(self) -> object:
        sizes = map(len, (self.tables, self.plugins, self.nodes, self.notes))
        return *sizes, dict(self.layouts), self.has_plugin, self.default_plugin, self.strategy

    def _text(self, text: str, key: str, depth: int) -> None:
        if depth > MAX_WRAPPINGS or (key, text) in self._seen:
            return
        self._seen.add((key, text))
        try:
            documents = _documents(text, must_parse=not depth or bool(_HOLDS_CONFIG.search(text)))
            if documents and all(map(_is_table, documents)):
                # From the text, so that a complaint has the right line.
                self.tables.append(parse_table({key or "(none)": text}))
            else:
                self._value(documents, key, depth)
        except (InputError, ValueError) as error:
            cause = cause_of(error) if isinstance(error, ValueError) else str(error)
            cause = cause.removeprefix(f"key {key or '(none)'}, ")
            raise InputError(f"in {quoted(key)}: {cause}" if depth else cause) from None

    def _value(self, value: Any, key: str, depth: int) -> None:
        if isinstance(value, str):
            if _HOLDS_YAML.search(value):
                self._text(value, key, depth + 1)
        elif _is_table(value):
            self._table(value)
        elif isinstance(value, list):
            for item in value:
                self._value(item, key, depth)
        elif isinstance(value, dict) and not self._config(value, key):
            self._wrapper(value, key, depth)

    def _table(self, entries: list[Any]) -> None:
        try:
            self.tables.append(parse_table({"": yaml_text(entries)}))
        except ValueError as error:
            raise ValueError(f"in the geometries: {str(error).partition(': ')[2]}") from None

    def _config(self, value: Json, key: str) -> bool:
        if "mig-configs" in value:
            for name, config in parted.parse(value).items():
                self._layout(name, config)
        elif plugin.is_config(value):
            self._plugin(key, plugin.parse(value))
        elif _is_early_table(value):
            self._table([{"models": [m], "allowedGeometries": g} for m, g in value.items()])
        elif value.get("kind") == "Node":
            metadata = checked(Node, value)["metadata"]
            self.nodes[metadata.get("name", "")] = metadata.get("labels", {})
        elif value.get("kind") in _QUOTAS:
            self.notes.append("Not carried over: nos's elastic quotas. Kueue can take their place.")
        else:
            return False
        return True

    def _layout(self, name: str, config: parted.Config) -> None:
        known = self.layouts.get(name, config)
        if known.mig_gpus != config.mig_gpus:
            raise ValueError(f"two different configs are named {quoted(name)}")
        self.layouts[name] = known.joined(config)

    def _plugin(self, name: str, config: plugin.Config) -> None:
        if self.plugins.setdefault(name, config) != config:
            which = f"are named {quoted(name)}" if name else "have no name; put them in a ConfigMap"
            raise ValueError(f"two different configs {which}")

    def _wrapper(self, value: Json, key: str, depth: int) -> None:
        if value.get("kind") == "ConfigMap":
            value = texts_in(checked(ConfigMap, value | {"metadata": {}}))
        else:
            self._settings(value, key)
        for name, inner in value.items():
            # kubectl keeps a copy of the whole object in an annotation.
            if name not in ("metadata", "status"):
                self._value(inner, name, depth)

    def _settings(self, value: Json, key: str) -> None:
        """Of the GPU Operator, of the plugin's own chart, or of the plugin's pod."""
        self._of_the_operator(value, key)
        program, stated = containers.program_of(value), containers.of_container(value)
        if key == "devicePlugin" or containers.are_values(value):
            config = value["config"] if isinstance(value.get("config"), dict) else {}
            self.plugins_configmap = _text_at(config, "name") or self.plugins_configmap
            self.default_plugin = _text_at(config, "default") or self.default_plugin
            if key == "devicePlugin" and _text_at(config, "name"):
                self.fallbacks = ("empty",)  # The GPU Operator's choice.
            self._placement(value)
            self._of_the_plugin([*containers.of_values(value), *stated], value)
        elif program == "config-manager":
            self._of_the_config_manager(stated)
        elif program == "nvidia-device-plugin" or (
            not program and any(map(is_the_plugins, stated))
        ):
            self._of_the_plugin(stated, value)
        elif _runs_the_plugin(value):
            self._placement(value)
            self.plugins_configmap = _configs_volume(value) or self.plugins_configmap

    def _of_the_operator(self, value: Json, key: str) -> None:
        if key == "mig":
            strategy = plugin.strategy_of("mig.strategy", value.get("strategy"))
            self.strategy = strategy or self.strategy
        elif key == "migManager" and isinstance(value.get("config"), dict):
            self.layouts_configmap = _text_at(value["config"], "name") or self.layouts_configmap
        elif key in _FEATURES and str(value.get("enabled")).lower() == "true":
            self.notes += notes_on(Setting(name, "true") for name in _FEATURES[key])

    def _of_the_plugin(self, settings: list[Setting], value: Json) -> None:
        self.has_plugin = True
        self._take(settings)
        if value.get("envFrom"):
            self.notes.append("Not carried over: the plugin's variables from envFrom.")

    def _of_the_config_manager(self, settings: list[Setting]) -> None:
        """It picks each node's config. Its other settings say how it hands that to the plugin."""
        keys = "defaultconfig", "nodelabel", "fallbackstrategies"
        self._take([setting for setting in settings if setting.key in keys])

    def _take(self, settings: list[Setting]) -> None:
        self.notes += notes_on(settings)
        self.strategy = plugin.strategy_in(settings) or self.strategy
        values = {key: setting.value for key, setting in in_force(settings).items()}
        self.default_plugin = values.get("defaultconfig") or self.default_plugin
        if fallbacks := values.get("fallbackstrategies"):
            self.fallbacks = tuple(word.strip() for word in fallbacks.split(","))

    def _placement(self, spec: Json) -> None:
        if labels := containers.narrowing_labels(spec):
            self.notes.append(
                f"Not carried over: the plugin runs only on some nodes, by "
                f"{listed(map(quoted, labels), 3)}. Narrow the policies' nodeSelector likewise, "
                "or the agent offers the other nodes' GPUs too."
            )


def _entries(value: Json, key: str) -> list[Json]:
    found = value.get(key)
    return [entry for entry in found if isinstance(entry, dict)] if isinstance(found, list) else []


def _runs_the_plugin(spec: Json) -> bool:
    return "nvidia-device-plugin" in map(containers.program_of, _entries(spec, "containers"))


def _configs_volume(spec: Json) -> str | None:
    """The ConfigMap from which the config manager picks."""
    mounts = (m for c in _entries(spec, "containers") for m in _entries(c, "volumeMounts"))
    names = [
        mount.get("name") for mount in mounts if mount.get("mountPath") == "/available-configs"
    ]
    for volume in _entries(spec, "volumes"):
        if volume.get("name") in names and isinstance(volume.get("configMap"), dict):
            return _text_at(volume["configMap"], "name")
    return None


def _text_at(value: Json, key: str) -> str | None:
    found = value.get(key)
    return found if found and isinstance(found, str) else None


def _documents(text: str, must_parse: bool) -> list[Any]:
    try:
        return [document for document in YamlParser(text) if document is not None]
    except InputError:
        if must_parse:
            raise
        return []


def _is_table(value: Any) -> bool:
    entries = value if isinstance(value, list) else ()
    return any(isinstance(entry, dict) and "allowedGeometries" in entry for entry in entries)


def _is_early_table(value: Json) -> bool:
    """nos first had a mapping from each model to its geometries."""
    return bool(value) and all(
        isinstance(geometries, list)
        and any(isinstance(g, dict) and any(re.match(r"\dg\.\d", p) for p in g) for g in geometries)
        for geometries in value.values()
    )
