import base64
import json
import textwrap

import pytest
import yaml

from reslice.cli.importing.parted import PCI_DEVICES
from reslice.model.families import families
from reslice.model.tables import parse_table
from reslice.sandbox import deployment
from reslice.sandbox.controlplane import control_plane
from tests.cli.saved import as_json, as_list, complaint, node, pod, run, save
from tests.support.kubectl import kubectl

NOS = """\
- models: [A30]
  allowedGeometries:
    - {1g.6gb: 4}
    - {2g.12gb: 3}
- models: [NVIDIA-A100-SXM4-80GB]
  allowedGeometries:
    - 7g.79gb: 1
"""
PARTED = """\
version: v1
mig-configs:
  plain:
    - {devices: all, mig-enabled: false}
  small:
    - devices: all
      mig-enabled: true
      mig-devices: {1g.10gb: 7}
  halves:
    - {devices: all, mig-enabled: true, mig-devices: {"3g.40gb": 2}}
  first-two:
    - {devices: all, mig-enabled: false}
    - {devices: [0, 1], mig-enabled: true, mig-devices: {2g.20gb: 1, 4g.40gb: 1}}
  by-board:
    - {device-filter: "0x20B710DE", devices: all, mig-enabled: true, mig-devices: {1g.6gb: 4}}
    - {device-filter: [0x20b010de], devices: all, mig-enabled: true, mig-devices: {1g.10gb: 4}}
"""
PLUGIN = """\
version: v1
sharing:
  timeSlicing:
    renameByDefault: true
    resources:
      - {name: nvidia.com/gpu, replicas: 4}
      - {name: mig-1g.10gb, replicas: 2}
"""
MIG, CONFIG = "nvidia.com/mig.config", "nvidia.com/device-plugin.config"
SINGLE = {"nvidia.com/mig.strategy": "single"}


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.yaml"
        path.write_text(content if isinstance(content, str) else yaml.safe_dump(content))
        return path

    return write


def imported(*arguments):
    done = run("import", *arguments)
    assert done.exit_code == 0, done.output
    return list(yaml.safe_load_all(done.stdout)), done.stderr


def specs(objects, kind="PartitionPolicy"):
    return {raw["metadata"]["name"]: raw["spec"] for raw in objects if raw["kind"] == kind}


def allowed(objects, model):
    geometries = parse_table(objects[0]["data"]).for_model(model)
    return geometries and [dict(geometry.counts) for geometry in geometries]


def in_configmap(**data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "theirs"}, "data": data}


def parted(name="a", **entry):
    fields = {"devices": "all", "mig-enabled": True, "mig-devices": {"1g.10gb": 7}}
    fields |= {key.replace("_", "-"): value for key, value in entry.items()}
    return {"version": "v1", "mig-configs": {name: [fields]}}


def test_a_nos_table_loses_only_what_cannot_be_built(file):
    objects, notes = imported(file(NOS))

    assert allowed(objects, "A30") == [{"1g.6gb": 4}]
    assert allowed(objects, "A100-SXM4-80GB") == [{"7g.80gb": 1}]
    assert specs(objects)["imported-nos"]["nodeSelector"] == {
        "matchLabels": {"nos.nebuly.com/gpu-partitioning": "mig"}
    }
    assert "Not carried over: {2g.12gb: 3} on the A30: that takes 6 slots of 4" in notes
    assert "7g.79gb became 7g.80gb" in notes


def argo(values):
    return {"kind": "Application", "spec": {"source": {"helm": {"values": yaml.safe_dump(values)}}}}


@pytest.mark.parametrize(
    ("bare", "wrapped"),
    [
        (NOS, in_configmap(known=NOS)),
        (NOS, {"gpuPartitioner": {"knownMigGeometries": yaml.safe_load(NOS)}}),
        (NOS, json.dumps(yaml.safe_load(NOS), indent="\t")),
        (NOS, {e["models"][0]: e["allowedGeometries"] for e in yaml.safe_load(NOS)}),
        (PARTED, PARTED.replace(" ", "\xa0")),
        (PARTED, as_list(in_configmap(config=PARTED), in_configmap(script="echo flags: ["))),
        (PARTED, {"migManager": {"config": {"data": {"config.yaml": PARTED}}}}),
        (PARTED, argo({"migManager": {"config": {"data": {"config.yaml": PARTED}}}})),
        (PLUGIN, in_configmap(any=PLUGIN)),
        (PLUGIN, {"config": {"map": {"default": PLUGIN}, "default": ""}}),
        (PLUGIN, {"devicePlugin": {"config": {"default": "x", "data": {"x": PLUGIN}}}}),
    ],
)
def test_a_config_is_found_however_it_is_wrapped(file, bare, wrapped):
    def content(source):
        return [raw.get("spec") or raw["data"] for raw in imported(file(source))[0]]

    assert content(wrapped) == content(bare)


def test_mig_parted_gives_modes_by_label_and_layouts_by_model(file):
    objects, _ = imported(file(PARTED), "--mig-strategy=mixed")

    def among(operator, *values):
        return {"matchExpressions": [{"key": MIG, "operator": operator, "values": list(values)}]}

    assert list(specs(objects).values()) == [
        {"nodeSelector": among("In", "small", "halves", "by-board"), "migMode": "Enable"},
        {"nodeSelector": {"matchLabels": {MIG: "first-two"}}, "gpus": [0, 1], "migMode": "Enable"},
        {
            "nodeSelector": among("NotIn", "small", "halves", "by-board", "first-two"),
            "migMode": "Keep",
        },
    ]
    assert not specs(objects, "SharingPolicy")
    assert allowed(objects, "A30") == [{"1g.6gb": 4}]
    assert allowed(objects, "A100-SXM4-40GB") == [{"1g.10gb": 4}]
    assert allowed(objects, "H100 PCIe") == [
        {"1g.10gb": 7},
        {"3g.40gb": 2},
        {"2g.20gb": 1, "4g.40gb": 1},
    ]
    assert allowed(objects, "H200") is None


def test_one_config_can_be_chosen_and_kept_ready(file):
    objects, _ = imported(file(PARTED), "--config=first-two", "--keep-ready", "--any-layout")

    (only,) = objects
    assert only["spec"]["keepReady"] == {"2g.20gb": 2, "4g.40gb": 2}
    assert "names 'tiny', but the files have 'plain'," in complaint(
        "import", file(PARTED), "--config=tiny"
    )


def test_no_mode_is_switched_where_the_board_decides(file):
    config = parted(device_filter="0x233010DE")
    config["mig-configs"]["a"].append(
        {"device-filter": "0x20B710DE", "devices": "all", "mig-enabled": False}
    )

    objects, notes = imported(file(config))

    assert list(specs(objects).values()) == [{"migMode": "Keep"}]
    assert "the MIG modes of 'a', which differ by device-filter" in notes


def test_the_files_that_the_mig_manager_writes_for_each_node_are_joined(file):
    def of_a_node(board, small, balanced):
        uniform = parted("all-1g.10gb", mig_devices={"1g.10gb": small})
        mixed = parted("all-balanced", device_filter=[board], mig_devices=balanced)
        return in_configmap(a=yaml.safe_dump(uniform), b=yaml.safe_dump(mixed))

    forty = of_a_node("0x20B010DE", 4, {"1g.5gb": 2, "3g.20gb": 1})
    eighty = of_a_node("0x20B210DE", 7, {"1g.10gb": 2, "3g.40gb": 1})

    objects, notes = imported(file(as_list(forty, eighty, forty)), "--mig-strategy=single")

    assert allowed(objects, "A100-SXM4-40GB") == [{"1g.10gb": 4}, {"1g.5gb": 2, "3g.20gb": 1}]
    assert allowed(objects, "A100-SXM4-80GB")[1:] == [{"1g.10gb": 7}, {"1g.10gb": 2, "3g.40gb": 1}]
    (single,) = specs(objects, "SharingPolicy").values()
    assert single["devices"] == {"profiles": ["1g.10gb"]}
    assert "Not carried over" not in notes


def test_every_family_has_its_pci_devices():
    assert PCI_DEVICES.keys() == {family.family for family in families()}


SHARED = "nvidia.com/gpu.shared"


@pytest.mark.parametrize(
    ("labels", "layout", "resource", "served", "profile"),
    [
        ({}, "whole=free", "nvidia.com/gpu", 1, "whole"),
        ({MIG: "plain", **SINGLE}, "whole=free", "nvidia.com/gpu", 1, "whole"),
        ({MIG: "halves"}, "3g.40gb@0=free", "nvidia.com/mig-3g.40gb", 2, "3g.40gb"),
        ({MIG: "halves", **SINGLE}, "3g.40gb@0=free", "nvidia.com/gpu", 2, "3g.40gb"),
        ({MIG: "halves", CONFIG: "dev", **SINGLE}, "3g.40gb@0=free", SHARED, 8, "3g.40gb"),
        ({MIG: "plain", CONFIG: "dev"}, "whole=free", SHARED, 4, "whole"),
        ({MIG: "small", CONFIG: "dev"}, "", "nvidia.com/mig-1g.10gb.shared", 14, "1g.10gb"),
        ({MIG: "small", CONFIG: "dev", **SINGLE}, "", SHARED, 28, "1g.10gb"),
        ({MIG: "small", CONFIG: "off"}, "", "nvidia.com/mig-1g.10gb", 7, "1g.10gb"),
    ],
)
def test_a_node_offers_as_much_as_before_under_the_same_name(
    tmp_path, file, labels, layout, resource, served, profile
):
    objects, _ = imported(file(PARTED), file(in_configmap(dev=PLUGIN, off="version: v1\n")))
    pods = [pod(f"p{number}", limits={resource: 1}) for number in range(30)]

    plan = as_json("plan", "-f", save(tmp_path, *objects, node("n", layout, labels=labels), *pods))

    assert [p["slices"][0]["profile"] for p in plan["placements"]] == [profile] * served


def test_under_single_each_board_gets_its_own_profile(file):
    objects, _ = imported(file(PARTED), "--config=by-board", file({"mig": {"strategy": "single"}}))

    devices = [spec["devices"] for spec in specs(objects, "SharingPolicy").values()]
    assert [(d["profiles"], d["models"][0]) for d in devices] == [
        (["1g.6gb"], "NVIDIA A30"),
        (["1g.10gb"], "NVIDIA A100-SXM4-40GB"),
    ]
    assert "mig.strategy" not in str(objects)


def test_the_default_config_applies_wherever_no_other_is_named(file):
    source = file(in_configmap(dev=PLUGIN, off="version: v1\n"))

    objects, _ = imported(source, "--default-config=dev")

    assert specs(objects, "SharingPolicy")["imported-dev"]["nodeSelector"] == {
        "matchExpressions": [{"key": CONFIG, "operator": "NotIn", "values": ["off"]}]
    }


def test_with_nodes_only_the_configs_in_use_get_policies(file):
    nodes = as_list(
        node("a", count=7, product="H100-PCIe-MIG-1g.10gb", labels={MIG: "small", **SINGLE}),
        node("b", count=2, product="H100-PCIe-MIG-3g.40gb", labels=SINGLE),
        node("c", count=1, product="Tesla-T4-SHARED"),
    )

    objects, notes = imported(file(PARTED), file(nodes))

    assert list(specs(objects)) == ["imported-small", "imported-as-they-are"]
    assert list(specs(objects, "SharingPolicy")) == ["imported-single-1g-10gb"]
    assert "Slices of b go by nvidia.com/gpu, and no policy here keeps that" in notes
    assert "GPUs of c are shared, and no policy here keeps that" in notes


def test_the_nodes_labels_outrank_the_strategy_in_the_values(file):
    nodes = as_list(node("a", count=7, labels={MIG: "small", **SINGLE}))

    objects, _ = imported(file(PARTED), file(nodes), file({"migStrategy": "mixed"}))

    (spec,) = specs(objects, "SharingPolicy").values()
    assert spec["nodeSelector"] == {"matchLabels": {MIG: "small"}}
    assert spec["resourceName"] == "nvidia.com/gpu"


MIXED = {"nvidia.com/mig.strategy": "mixed"}


def test_saved_nodes_keep_the_strategys_label_out_of_the_selectors(tmp_path, file):
    nodes = [
        node("a", count=7, product="H100-PCIe-MIG-INVALID", labels={MIG: "small", **SINGLE}),
        node("b", count=2, labels={MIG: "halves", **MIXED}),
    ]
    nodes[0]["metadata"]["labels"]["nvidia.com/gpu.sharing-strategy"] = ""

    objects, notes = imported(file(PARTED), file(as_list(*nodes)))

    (spec,) = specs(objects, "SharingPolicy").values()
    assert spec["nodeSelector"] == {"matchLabels": {MIG: "small"}}
    assert "are shared" not in notes
    later = node("a", "", labels={MIG: "small", **MIXED})
    saved = save(tmp_path, *objects, later, pod("p", limits={"nvidia.com/gpu": 1}))
    assert as_json("plan", "-f", saved)["placements"][0]["slices"][0]["profile"] == "1g.10gb"


def test_nodes_that_only_their_strategy_tells_apart_get_a_label_that_lasts(file):
    nodes = as_list(
        node("a", count=7, product="H100-PCIe-MIG-1g.10gb", labels={MIG: "small", **SINGLE}),
        node("b", count=1, labels={MIG: "small", **MIXED}),
    )

    objects, notes = imported(file(PARTED), file(PLUGIN), file(nodes))

    terms = {
        name: spec["nodeSelector"]["matchExpressions"]
        for name, spec in specs(objects, "SharingPolicy").items()
        if "devices" in spec
    }
    assert terms == {
        "imported-time-slices-1g-10gb": [{"key": "reslice.dev/single", "operator": "DoesNotExist"}],
        "imported-single-1g-10gb": [{"key": "reslice.dev/single", "operator": "Exists"}],
    }
    assert "label nodes -l nvidia.com/mig.strategy=single reslice.dev/single=true" in notes
    assert "no policy here keeps that" not in notes


@pytest.mark.parametrize("key", ["default", "any"])
def test_under_the_gpu_operator_a_config_that_is_not_named_the_default_is_none(file, key):
    operator = {"devicePlugin": {"config": {"name": "theirs"}}}

    objects, _ = imported(file(operator), file(in_configmap(**{key: PLUGIN})))

    assert specs(objects, "SharingPolicy")[f"imported-{key}"]["nodeSelector"] == {
        "matchLabels": {CONFIG: key}
    }


def test_a_model_whose_profiles_go_by_several_names_is_not_limited_to_some(file):
    usual = parted("a", mig_devices={"3g.93gb": 2}), parted("b")
    assert allowed(imported(file(list(usual)))[0], "NVIDIA GB200") == [{"3g.93gb": 2}]

    objects, notes = imported(file([*usual, parted("c", mig_devices={"3g.95gb": 2})]))

    assert allowed(objects, "NVIDIA GB200") is None
    assert allowed(objects, "H100 PCIe") == [{"1g.10gb": 7}]
    assert "The NVIDIA GB200 may take any layout" in notes


def variables(**values):
    return {"env": [{"name": name, "value": value} for name, value in values.items()]}


@pytest.mark.parametrize(
    ("config", "names"),
    [
        ({"config": {"name": "", "map": {}}, "migStrategy": None, "deviceListStrategy": None}, ""),
        (
            {"flags": {"failOnInitError": True, "plugin": {"deviceListStrategy": "envvar"}}},
            "flags.failOnInitError, flags.plugin.deviceListStrategy",
        ),
        (
            {"devicePlugin": variables(DEVICE_ID_STRATEGY="uuid", NVIDIA_VISIBLE_DEVICES="all")},
            "DEVICE_ID_STRATEGY, NVIDIA_VISIBLE_DEVICES",
        ),
    ],
)
def test_a_plugin_with_the_usual_settings_needs_one_policy_and_no_variable(file, config, names):
    objects, notes = imported(file(config))

    assert specs(objects) == {"imported-as-they-are": {"migMode": "Keep"}}
    assert notes == (names and f"reslice: The agent needs nothing in place of {names}.\n")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_config_that_kubectl_has_filed_as_binary_is_read(file, encoding):
    data = base64.b64encode(f"# Größe\n{PLUGIN}".encode(encoding)).decode()

    objects, _ = imported(file(in_configmap() | {"binaryData": {"default": data}}))

    assert [spec["replicas"] for spec in specs(objects, "SharingPolicy").values()] == [4, 2]


def sharing_by(way, **fields):
    resource = {"name": "gpu", "replicas": 2} | fields.pop("resource", {})
    return {"version": "v1", "sharing": {way: {"resources": [resource], **fields}}}


@pytest.mark.parametrize(
    ("config", "note"),
    [
        (parted(mig_devices={"1c.3g.40gb": 3}), "not '1c.3g.40gb'"),
        (parted(mig_devices={"1g.10gb": 8}), "no model that reslice knows can build it"),
        (parted(device_filter="0x20B710DE"), "on the A30, it has no profile 1g.10gb"),
        (parted(device_filter="0xABCD10DE"), "the layouts for 0xABCD10DE"),
        (parted("a b\x1b[2J"), "No policy for 'a b\\x1b[2J'"),
        (sharing_by("mps"), "Not carried over: MPS"),
        (sharing_by("timeSlicing", failRequestsGreaterThanOne=True), "failRequestsGreater"),
        (sharing_by("timeSlicing", resource={"devices": [0]}), "rename and devices"),
        (sharing_by("timeSlicing", resource={"name": "tpu"}), "'nvidia.com/tpu' is neither"),
        (sharing_by("timeSlicing", renameByDefalt=True), "'sharing.timeSlicing.renameByDefalt'"),
        ({"version": "v1", "flags": {"gdsEnabled": True}}, "flags.gdsEnabled, give the agent"),
        ({"version": "v1", "flags": {"migStrategy": "single"}}, "the single strategy, since"),
        (
            {"flags": {"plugin": {"deviceListStrategy": ["envvar", "cdi-cri"]}}},
            'RESLICE_DEVICE_LIST_STRATEGY="envvar,cdi-cri"',
        ),
        ({"deviceListStrategy": "cdi-cri"}, 'RESLICE_DEVICE_LIST_STRATEGY="cdi-cri"'),
        ({"migStrategy": None, "compatWithCPUManager": True}, 'RESLICE_PASS_DEVICE_SPECS="true"'),
        ({"migStrategy": "mixed", "gdsEnabled": True}, 'RESLICE_GDS_ENABLED="true"'),
        (
            {"devicePlugin": variables(DEVICE_LIST_STRATEGY="volume-mounts")},
            'RESLICE_DEVICE_LIST_STRATEGY="volume-mounts"',
        ),
        (
            {"containers": [{"image": "k8s-device-plugin:1", **variables(MIG_STRATEGY="single")}]},
            "the single strategy, since",
        ),
        (
            {"name": "c", "image": "k8s-device-plugin:1", "args": ["--mig-strategy", "single"]},
            "the single strategy, since",
        ),
        (
            {"devicePlugin": {"args": ["--pass-device-specs", "--fail-on-init-error=false"]}},
            'In place of --pass-device-specs, give the agent RESLICE_PASS_DEVICE_SPECS="true"',
        ),
        (
            {"containers": {"main": variables(DEVICE_LIST_STRATEGY="cdi-cri")}},
            'RESLICE_DEVICE_LIST_STRATEGY="cdi-cri"',
        ),
        (parted(), "The files do not tell the MIG strategy"),
        ({"devicePlugin": {"config": {"name": "ts"}}}, "time slices in the ConfigMap 'ts'"),
        (
            {"mig": {"strategy": "mixed"}, "migManager": {"config": {"name": "ours"}}},
            "layouts in the ConfigMap 'ours'",
        ),
        (as_list(parted(), node("n", labels={MIG: "b"})), f"'b', which nodes' label {MIG} names"),
        ([parted(f"c{gpu}", devices=[gpu]) for gpu in range(11)], "These are 13 policies"),
        (NOS.replace("A30", "A31"), "'A31' is none that reslice knows"),
        (NOS + "---\nkind: ElasticQuota\n", "nos's elastic quotas"),
    ],
)
def test_what_is_not_carried_over_is_named(file, config, note):
    assert note in imported(file(config))[1]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("", "the file is empty"),
        ("kind: Pod\n", "found no nos geometries"),
        ("a: [\n", "YAML, line 2"),
        (NOS.replace("4}", "many}"), "line 3: the count of 1g.6gb"),
        (in_configmap(t=NOS.replace("4}", "many}")), "in 't': line 3: the count of 1g.6gb"),
        (in_configmap(c=PARTED + "  x: ["), "in 'c': YAML, line 18"),
        (parted(devices="some"), "mig-configs.a.0.devices: expected all, or a list"),
        (parted(mig_enabled=False), "mig-devices although mig-enabled is false"),
        (parted(device_filter="A100"), "'A100' is not a PCI ID"),
        ({"mig": {"strategy": "Single"}}, "mig.strategy should be none, single or mixed"),
        ({"devicePlugin": variables(MIG_STRATEGY="all")}, "MIG_STRATEGY should be none, single"),
        (parted(mig_device={}), "mig-device: Extra inputs"),
        (sharing_by("mps", resource={"replicas": 0}), "replicas: Input should be greater"),
        ([parted(), parted(devices=[0])], "two different configs are named 'a'"),
        (PLUGIN.replace("timeSlicing", "mps") + "---\n" + PLUGIN, "two different configs have no"),
    ],
)
def test_bad_input_is_named(file, config, cause):
    assert cause in complaint("import", file(config))


@pytest.mark.cluster
def test_kubectl_applies_the_output_and_names_stay_text(binaries, file):
    names = ["y", "N", "1e3", "0o7", "010", "true", "null", "1_0", "A.b", "a-b", "x" * 63]
    entry = "[{devices: [%d], mig-enabled: true, mig-devices: {1g.10gb+me: 1}}]"
    configs = "".join(f'"{name}": {entry % gpu}\n' for gpu, name in enumerate(names))
    odd = file(PARTED + textwrap.indent(configs, "  "))
    table = file(NOS.replace("[A30]", '["a: b #c", "n", A30]'))
    arguments = "import", odd, table, file(in_configmap(dev=PLUGIN)), "--keep-ready"
    printed, wanted = run(*arguments).stdout, as_json(*arguments)["items"]

    with control_plane(binaries) as plane:
        deployment.install(plane)
        stored = json.loads(kubectl(plane, "apply", "-f", "-", "-o", "json", stdin=printed))[
            "items"
        ]

    assert stored[0]["data"] == wanted[0]["data"]
    assert allowed(stored, "a: b #c") == [{"1g.6gb": 4}, {"2g.12gb": 3}]
    for found, sent in zip(stored[1:], wanted[1:], strict=True):
        assert sent["spec"].items() <= found["spec"].items()
    labels = (spec["nodeSelector"].get("matchLabels", {}) for spec in specs(stored).values())
    assert {one.get(MIG) for one in labels} >= set(names)
