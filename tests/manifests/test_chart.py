"""The chart, rendered offline, against what kustomize renders."""

import json
import re
import tomllib
from itertools import cycle, product

import pytest
import yaml

from tests.manifests.editing import replace_in
from tests.manifests.kustomizing import MANIFESTS, copy_of_manifests, in_order, kustomized
from tests.support.helm import CHART, EVERYTHING, HelmError, helm, rendered
from tools import ROOT

ON = {
    "gpu-operator": "driver.source=gpu-operator",
    "driver-root": "driver.root=/opt/gpu/driver",
    "webhook": "webhook.enabled=true",
    "webhook/cert-manager": "webhook.certManager=true",
    "monitoring": "monitoring.enabled=true",
}
OFF = {"without-webhook": "webhook.enabled=false"}


def pods(values):
    workloads = (it for it in rendered(values) if it["kind"] in ("Deployment", "DaemonSet"))
    return {it["metadata"]["name"]: it["spec"]["template"]["spec"] for it in workloads}


# The options of the agent and the others change different objects, so each pair need not meet.
OF_THE_AGENT = product([(), ("gpu-operator",)], [(), ("driver-root",)])
OF_THE_REST = product(
    [("without-webhook",), ("webhook",), ("webhook/cert-manager",)], [(), ("monitoring",)]
)
CHOICES = [sum(agent + rest, ()) for agent, rest in zip(cycle(OF_THE_AGENT), OF_THE_REST)]


@pytest.mark.parametrize("choice", CHOICES, ids="+".join)
def test_it_agrees_with_kustomize_for_every_choice_of_options(choice):
    overlay = "gpu-operator" if "gpu-operator" in choice else "host-driver"
    components = ["kubelet-dir", *(name for name in choice if name != overlay)]
    settings = [f"--set={(ON | OFF)[name]}" for name in choice]

    text = helm("template", CHART, "--set=kubelet.dir=/var/lib/k0s/kubelet", *settings)

    with copy_of_manifests() as folder:
        expected = kustomized(folder, overlay, components)
    assert in_order(yaml.load_all(text, yaml.CSafeLoader)) == expected


@pytest.mark.parametrize("choice", [(), ("driver-root", "gpu-client", "monitoring")], ids="+".join)
def test_it_agrees_on_dra_and_every_component_reaches_both_agents(choice):
    settings = [f"--set={ON[name]}" for name in choice if name in ON]
    if "gpu-client" in choice:
        settings.append(r"--set-string=agent.nodeSelector.nvidia\.com/gpu\.deploy\.client=true")
    settings += "--set=dra.enabled=true", "--set=kubelet.dir=/var/lib/k0s/kubelet"

    text = helm("template", CHART, *settings)

    with copy_of_manifests() as folder:
        expected = kustomized(folder, "dra", ["kubelet-dir", *choice])
    assert in_order(yaml.load_all(text, yaml.CSafeLoader)) == expected
    assert sum(it["kind"] == "DaemonSet" for it in expected) == 2


def test_its_version_is_the_projects():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == project["version"]


def test_every_component_and_overlay_is_an_option():
    folders = {
        str(it.parent.relative_to(MANIFESTS)) for it in MANIFESTS.rglob("kustomization.yaml")
    }
    others = {".", "base", "host-driver", "base/webhook", "kubelet-dir", "gpu-client", "dra", *OFF}
    assert {folder.removeprefix("overlays/") for folder in folders} == ON.keys() | others


def test_the_kustomization_offers_every_component_in_an_order_that_works():
    with copy_of_manifests() as folder:
        offered = re.findall(r"^# +- (\S+)", (folder / "kustomization.yaml").read_text(), re.M)
        agent = {"nodeSelector": {"nvidia.com/gpu.deploy.client": "true"}}
        expected = in_order(rendered(EVERYTHING | {"agent": agent}))
        assert (
            kustomized(folder, "gpu-operator", [it for it in offered if it not in OFF]) == expected
        )
        assert OFF.keys() <= set(offered)


def test_the_defaults_agree():
    with copy_of_manifests() as folder:
        assert in_order(rendered()) == kustomized(folder, "host-driver", [])


def test_other_paths_and_another_image_agree():
    values = EVERYTHING | {
        "image": {"repository": "registry.example.com:5000/gpu/reslice", "tag": "7"},
        "driver": {"source": "gpu-operator", "root": "/srv/nvidia/"},
        "kubelet": {"dir": "/data/kubelet", "devicePluginsDir": "/data/plugins"},
    }
    edits = {
        ".": {
            "newName: reslice": f"newName: {values['image']['repository']}",
            "newTag: ": 'newTag: "7" #',
        },
        "driver-root": {
            "/opt/gpu/driver": "/srv/nvidia",
            "t/driver": "t/nvidia",
            "/opt/gpu": "/srv",
        },
        "kubelet-dir": {
            "/var/lib/k0s": "/data",
            "/var/lib/kubelet/device-plugins": "/data/plugins",
        },
    }
    with copy_of_manifests() as folder:
        for name, replacements in edits.items():
            replace_in(folder / name / "kustomization.yaml", replacements)
        components = ["kubelet-dir", *(name for name in ON if name != "gpu-operator")]
        assert in_order(rendered(values)) == kustomized(folder, "gpu-operator", components)


def test_a_workloads_settings_reach_its_container_and_no_other():
    toleration = {"key": "infra", "operator": "Exists"}
    env = {"RESLICE_DEVICE_LIST_STRATEGY": "envvar", "RESLICE_PASS_DEVICE_SPECS": False}
    plain, changed = (
        pods(EVERYTHING),
        pods(
            EVERYTHING
            | {
                "agent": {"env": env, "resources": {"limits": {"memory": "2Gi"}}},
                "planner": {"nodeSelector": {"pool": "infra"}, "tolerations": [toleration]},
            }
        ),
    )

    (container,) = changed["reslice-agent"]["containers"]
    assert [it["value"] for it in container["env"] if it["name"] in env] == ["envvar", "false"]
    assert container["resources"]["limits"] == {"memory": "2Gi"}
    assert container["resources"]["requests"] == {"cpu": "0", "memory": "0"}
    assert changed["reslice-planner"] == plain["reslice-planner"] | {
        "nodeSelector": {"kubernetes.io/os": "linux", "pool": "infra"},
        "tolerations": [toleration],
    }
    assert changed["reslice-webhook"] == plain["reslice-webhook"]


def test_every_pod_is_told_how_to_pull_the_image():
    found = pods(EVERYTHING | {"image": {"pullSecrets": ["a", "b"], "pullPolicy": "Always"}})
    assert len(found) == 3
    for pod in found.values():
        assert pod["imagePullSecrets"] == [{"name": "a"}, {"name": "b"}]
        assert {container["imagePullPolicy"] for container in pod["containers"]} == {"Always"}


def test_a_table_stays_text():
    tables = {"a.yaml": "# {{ .Values }} <ü> \U0001f680\r\n---\n- models: ['A30']\n\n", "1": "no"}
    (configmap,) = (it for it in rendered({"geometries": tables}) if it["kind"] == "ConfigMap")
    assert configmap["data"] == tables


def test_the_namespace_can_be_left_to_someone_else():
    without = rendered({"createNamespace": False})
    assert [it["kind"] for it in rendered() if it not in without] == ["Namespace"]


def test_it_has_no_hooks_and_keeps_only_what_holds_the_users_settings():
    objects = rendered(EVERYTHING)
    text = helm("template", "reslice", CHART, values=EVERYTHING)
    assert "helm.sh/hook" not in text
    for key in ("helm.sh/resource-policy", "sync-options", "fluxcd.io/prune"):
        assert {it["metadata"]["name"] for it in objects if key in json.dumps(it["metadata"])} == {
            "partitionpolicies.reslice.dev",
            "sharingpolicies.reslice.dev",
            "reslice-system",
            "reslice-geometries",
        }


def test_the_values_of_a_release_that_had_no_spare_agent_are_accepted():
    assert rendered({"agent": {"spare": False}}) == rendered()


def test_the_linter_passes_it():
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=EVERYTHING)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"webhok": {"enabled": True}}, "webhok"),
        ({"webhook": {"enabled": "false"}}, "/webhook/enabled"),
        ({"webhook": {"enabled": False, "certManager": True}}, "/webhook/enabled"),
        ({"agent": {"spare": True}}, "/agent/spare"),
        ({"driver": {"source": "container"}}, "/driver/source"),
        ({"driver": {"root": "/"}}, "/driver/root"),
        ({"kubelet": {"dir": "var/lib/kubelet"}}, "/kubelet/dir"),
        ({"image": {"repository": "registry.example.com/reslice:1"}}, "/image/repository"),
        ({"image": {"tag": 1.10}}, "/image/tag"),
        ({"geometries": {"a.yaml": [{"models": ["A30"]}]}}, "/geometries/a.yaml"),
    ],
    ids=str,
)
def test_a_bad_value_is_named(values, named):
    with pytest.raises(HelmError, match=named):
        rendered(values)
