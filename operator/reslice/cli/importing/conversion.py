"""From what was found to objects, and to notes on what they do not cover."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeVar

from pydantic import TypeAdapter

from reslice.cli.errors import InputError
from reslice.cli.importing import parted, plugin, policies
from reslice.cli.importing.geometries import Allowed
from reslice.cli.importing.policies import NOS_LABEL, SINGLE_LABEL, STRATEGY_LABEL, Draft, Term
from reslice.cli.importing.search import Findings
from reslice.cli.rendering.objects import yaml_text
from reslice.model.estimates import PRODUCT_LABEL, split_product
from reslice.model.names import GEOMETRY_CONFIGMAP, GROUP, NAMESPACE, POLICY_KIND, VERSION
from reslice.model.policies import LabelValue, PolicySpec
from reslice.model.records import Json, cause_of
from reslice.model.selectors import selects
from reslice.model.sharing import SharingSpec
from reslice.model.tables import parse_table
from reslice.model.text import listed, quoted

TABLE_KEY = "imported.yaml"
MANY_POLICIES = 10

_T = TypeVar("_T")
_LABEL_VALUE: TypeAdapter[str] = TypeAdapter(LabelValue)
_Nodes = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class Options:
    configs: tuple[str, ...] = ()
    default_plugin: str | None = None
    strategy: str | None = None
    keep_ready: bool = False
    any_layout: bool = False


def convert(found: Findings, options: Options) -> tuple[list[Json], list[str]]:
    from_nvidia = bool(found.layouts or found.plugins or found.has_plugin or found.strategy)
    if not (from_nvidia or found.tables):
        raise InputError(
            "found no nos geometries (allowedGeometries), mig-parted config (mig-configs) or "
            "device plugin config (flags, sharing)"
        )
    notes = [*found.notes, *_missing_configmaps(found)]
    chosen = {name: _named(found.layouts, name, "--config") for name in options.configs}
    drafts = [policies.for_nos()] if found.tables else []
    if found.tables:
        notes.append(
            f"The policy selects the nodes labelled {NOS_LABEL}=mig. Not carried over, if you use "
            "them: nos's MPS partitioning, elastic quotas and batch windows."
        )
    if from_nvidia:
        apart = (Term(NOS_LABEL, "NotIn", ("mig",)),) if found.tables else ()
        for draft in _for_nvidia(found, chosen, options, notes):
            drafts.append(draft._replace(terms=draft.terms + apart * (draft.kind == POLICY_KIND)))
    objects = _objects(drafts)
    notes += _selector_notes(drafts)
    if len(objects) > MANY_POLICIES and not found.nodes:
        notes.append(
            f"These are {len(objects)} policies. To get only those that your nodes use, add a "
            "file from: kubectl get nodes -o yaml"
        )
    notes += _uncovered(found.nodes, objects)
    if not options.any_layout:
        # First, so that no policy is in force before its limits.
        objects[:0] = _configmap(found, chosen or found.layouts, notes)
    return objects, list(dict.fromkeys(notes))


def _missing_configmaps(found: Findings) -> Iterator[str]:
    for name, configs, lost in (
        (found.layouts_configmap, found.layouts, "MIG modes and layouts"),
        (found.plugins_configmap, found.plugins, "time slices"),
    ):
        if name and not configs:
            yield f"Not carried over: the {lost} in the ConfigMap {quoted(name)}. Add it as a file."


def _named(configs: Mapping[str, _T], name: str, where: str) -> _T:
    if name not in configs:
        names = listed(map(quoted, filter(None, configs))) or "none"
        raise InputError(f"{where} names {quoted(name)}, but the files have {names}")
    return configs[name]


def _for_nvidia(
    found: Findings,
    chosen: Mapping[str, parted.Config],
    options: Options,
    notes: list[str],
) -> Iterator[Draft]:
    layouts = _selectable(
        chosen or found.layouts, parted.LABEL, {} if chosen else found.nodes, notes
    )
    default = _default_plugin(found, options, notes)
    others = {name: config for name, config in found.plugins.items() if name != default}
    plugins = _selectable(others, plugin.LABEL, found.nodes, notes)
    plugins |= {} if default is None else {default: found.plugins[default]}
    for name, config in plugins.items():
        notes += (f"{quoted(name)}: {note}" if name else note for note in config.notes)
    notes += _unknown_configs(found)
    notes += _layout_notes(layouts, options.keep_ready)
    labelled = [labels for labels in found.nodes.values() if STRATEGY_LABEL in labels]
    in_force = {labels[STRATEGY_LABEL] for labels in labelled}
    # The labels tell what is in force, which may differ from node to node.
    strategy = options.strategy or (found.strategy if in_force <= {found.strategy} else None)
    singles = {name == "single" for name in ([strategy] if strategy else in_force)}
    strategies = policies.Strategies(singles.pop() if len(singles) == 1 else None, labelled)
    stated = {strategy} if strategy else {config.strategy for config in plugins.values()}
    notes += _strategy_notes(layouts, "single" in stated)
    yield from policies.partitioning(layouts, options.keep_ready, bool(chosen))
    for scope in policies.scopes(plugins, default):
        yield from policies.sharing(scope, strategies)
        yield from policies.single(layouts, scope, strategies)


def _selectable(
    configs: Mapping[str, _T], label: str, nodes: _Nodes, notes: list[str]
) -> dict[str, _T]:
    """Those that a node's label can name. Of these, the ones in use, if the nodes are known."""
    usable = {name: config for name, config in configs.items() if _is_label_value(name)}
    for name in sorted(configs.keys() - usable.keys()):
        notes.append(f"No policy for {quoted(name)}: no label can have that value.")
    in_use = {labels.get(label) for labels in nodes.values()}
    if nodes and (idle := [name for name in usable if name not in in_use]):
        notes.append(f"No policy for {listed(idle, 3)}: no node's label {label} has that value.")
    return {name: config for name, config in usable.items() if not nodes or name in in_use}


def _unknown_configs(found: Findings) -> Iterator[str]:
    for label, configs in ((parted.LABEL, found.layouts), (plugin.LABEL, found.plugins)):
        in_use = {labels[label] for labels in found.nodes.values() if label in labels}
        # The GPU Operator gives all-disabled to every node, whatever its config.
        if unknown := sorted(in_use - {*configs, "all-disabled"}):
            names = listed(map(quoted, unknown), 3)
            yield f"Not carried over: {names}, which nodes' label {label} names and no file has."


def _is_label_value(name: str) -> bool:
    try:
        return bool(_LABEL_VALUE.validate_python(name))
    except ValueError:
        return False


def _default_plugin(found: Findings, options: Options, notes: list[str]) -> str | None:
    if options.default_plugin:
        _named(found.plugins, options.default_plugin, "--default-config")
        return options.default_plugin
    if (stated := found.default_plugin) and stated not in found.plugins:
        notes.append(f"The plugin's default config {quoted(stated)} is not among the files.")
        return None
    fallbacks = set(takewhile(lambda name: name != "empty", found.fallbacks))
    wanted = stated, "", "default" if "named" in fallbacks else None
    names = [name for name in wanted if name in found.plugins]
    if not names and len(found.plugins) == 1 and "single" in fallbacks:
        names = list(found.plugins)
        notes.append(f"{quoted(names[0])} is the plugin's only config, so it applies to all nodes.")
    if not names and found.plugins:
        notes.append(f"Nodes without the label {plugin.LABEL} share nothing; see --default-config.")
    return names[0] if names else None


def _layout_notes(configs: Mapping[str, parted.Config], keep_ready: bool) -> Iterator[str]:
    for name, config in configs.items():
        if config.mig_gpus is None:
            yield (
                f"Not carried over: the MIG modes of {quoted(name)}, which differ by "
                "device-filter. Its GPUs keep the modes that they have."
            )
        elif keep_ready and config.ready is None:
            yield f"No keepReady for {quoted(name)}: its layout differs by device-filter."
    if any(config.mig_gpus for config in configs.values()):
        yield (
            "Layouts are no longer fixed: idle slices make way for what pods ask. Remove NVIDIA's "
            f"MIG manager first, and leave the label {parted.LABEL}, by which the policies select."
        )


def _selector_notes(drafts: Iterable[Draft]) -> Iterator[str]:
    keys = {term.key for draft in drafts for term in draft.terms}
    if STRATEGY_LABEL in keys:
        yield (
            f"The files do not tell the MIG strategy, so the policies follow the label "
            f"{STRATEGY_LABEL}, and stop matching if you change the strategy. To avoid that, set "
            "--mig-strategy, or add the nodes as a file."
        )
    if SINGLE_LABEL in keys:
        yield (
            "Only some nodes have the single strategy. Mark them before you apply the policies: "
            f"kubectl label nodes -l {STRATEGY_LABEL}=single {SINGLE_LABEL}=true"
        )


def _strategy_notes(configs: Mapping[str, parted.Config], is_stated: bool) -> Iterator[str]:
    if is_stated and not any(list(config.uniform()) for config in configs.values()):
        yield (
            "Not carried over: the single strategy, since the files do not tell the profile. Add "
            "the mig-parted config, or pods that ask for nvidia.com/gpu get no slice."
        )


def _objects(drafts: Iterable[Draft]) -> list[Json]:
    objects, taken = [], set[str]()
    for draft in drafts:
        taken.add(name := policies.object_name(draft.name, taken))
        spec = (
            {"nodeSelector": policies.selector(draft.terms)} if draft.terms else {}
        ) | draft.spec
        try:
            (PolicySpec if draft.kind == POLICY_KIND else SharingSpec).model_validate(spec)
        except ValueError as error:
            raise InputError(f"{name} would be no valid {draft.kind}: {cause_of(error)}") from None
        about = {"apiVersion": f"{GROUP}/{VERSION}", "kind": draft.kind}
        objects.append({**about, "metadata": {"name": name}, "spec": spec})
    return objects


def _uncovered(nodes: _Nodes, objects: list[Json]) -> Iterator[str]:
    """The nodes whose labels show a resource name that no policy continues."""
    specs = [SharingSpec.model_validate(o["spec"]) for o in objects if o["kind"] != POLICY_KIND]
    unnamed, unshared = [], []
    for name, labels in nodes.items():
        marked = (
            {**labels, SINGLE_LABEL: "true"} if labels.get(STRATEGY_LABEL) == "single" else labels
        )
        ours = [spec for spec in specs if selects(spec.node_selector.requirements, marked)]
        product = labels.get(PRODUCT_LABEL, "")
        profile = split_product(product)[1]
        kept = (name for spec in ours for name in spec.devices.profiles or ())
        if parted.is_profile(profile) and profile not in kept:
            unnamed.append(name)
        # It is empty beside a product that ends in -MIG-INVALID.
        is_shared = labels.get("nvidia.com/gpu.sharing-strategy", "") not in ("", "none")
        if (is_shared or product.endswith("-SHARED")) and all(s.replicas == 1 for s in ours):
            unshared.append(name)
    if unnamed:
        yield f"Slices of {listed(unnamed, 3)} go by nvidia.com/gpu, and no policy here keeps that."
    if unshared:
        yield f"GPUs of {listed(unshared, 3)} are shared, and no policy here keeps that."


def _configmap(
    found: Findings, configs: Mapping[str, parted.Config], notes: list[str]
) -> list[Json]:
    allowed = Allowed()
    for table in found.tables:
        allowed.add_table(table)
    allowed.add_configs(configs)
    notes += allowed.notes
    if not (entries := allowed.entries()):
        return []
    data = {TABLE_KEY: yaml_text(entries)}
    try:
        parse_table(data)
    except ValueError as error:
        raise InputError(f"the geometry table would be invalid: {error}") from None
    notes.append(
        "The ConfigMap limits each model, on all nodes, to the layouts in these files. To allow "
        "all that the hardware can build, add --any-layout."
    )
    metadata = {"name": GEOMETRY_CONFIGMAP, "namespace": NAMESPACE}
    return [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}]
