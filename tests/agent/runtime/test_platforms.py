"""The default install, on a staged tree of each platform."""

import ctypes
from pathlib import Path

import pytest

from reslice.agent.deviceplugin.response import response_for
from reslice.agent.runtime import ctk, gpu_operator
from reslice.agent.runtime.delivery import Obstacles
from reslice.agent.runtime.gpu_operator import Presence, presence
from reslice.agent.runtime.settings import Strategy
from tests.support.staged_driver import (
    CDI_OFF,
    GKE,
    OPERATOR_DRIVER,
    OPERATOR_TOOLKIT,
    TOOLKIT_READY,
    VERSION,
    slice_of,
)

DEVICES = [slice_of(0, 1)]
CDI, HOST_HOOK = "cdi-annotations,cdi-cri", "/usr/bin/nvidia-cdi-hook"
OPERATOR_HOOK = f"{OPERATOR_TOOLKIT}/nvidia-cdi-hook"
HOST_CONFIG = "/etc/nvidia-container-runtime/config.toml"
NO_ENVVAR = "accept-nvidia-visible-devices-envvar-when-unprivileged = false\n"
MOUNTS = "accept-nvidia-visible-devices-as-volume-mounts = true\n"


def strategies_of(response):
    shown = {
        "cdi-annotations": response.annotations,
        "cdi-cri": response.cdi_devices,
        "envvar": response.envs.get("NVIDIA_VISIBLE_DEVICES") == "MIG-0-1",
        "volume-mounts": any(mount.host_path == "/dev/null" for mount in response.mounts),
    }
    return ",".join(name for name, evidence in shown.items() if evidence)


def serve(run, delivery):
    assert run(delivery.prepare(DEVICES)) == Obstacles()
    return response_for(delivery.prepared(["MIG-0-1"]))


def with_files(host, files):
    for path, text in files.items():
        host.write(path, text)
    return host


def host_toolkit(host, files, **driver):
    return with_files(host.install_driver(**driver).install_hook(HOST_HOOK), files)


def operator_with_folders_of_its_own(host):
    host.install_driver().install_driver("/opt/nv/driver").install_operators_toolkit(
        folder="/opt/t"
    )
    host.write("/run/nvidia/validations/driver-ready", "NVIDIA_DRIVER_ROOT=/opt/nv/driver\n")


def openshift(host):
    host.path("/var/usrlocal").mkdir(parents=True)
    host.path("/usr").mkdir()
    host.path("/usr/local").symlink_to("../var/usrlocal")
    host.install_driver(OPERATOR_DRIVER).install_operators_toolkit()


TESLA = "usr/lib/nvidia/tesla"
# How it is staged; then the folder of its libraries, its device root, the strategies and the hook.
PLATFORMS = {
    "no toolkit": (lambda h: h.install_driver(), "/usr/lib64", "", "envvar", None),
    "Operator": (
        lambda h: h.install_driver(OPERATOR_DRIVER).install_operators_toolkit(),
        *(f"{OPERATOR_DRIVER}/usr/lib64", OPERATOR_DRIVER, CDI, OPERATOR_HOOK),
    ),
    "Operator beside a host's leftover driver": (
        lambda h: h.install_driver().install_driver(OPERATOR_DRIVER).install_operators_toolkit(),
        *(f"{OPERATOR_DRIVER}/usr/lib64", OPERATOR_DRIVER, CDI, OPERATOR_HOOK),
    ),
    "Operator on a host driver": (
        lambda h: host_toolkit(h, {}).install_operators_toolkit(),
        *("/usr/lib64", "", CDI, OPERATOR_HOOK),
    ),
    "Operator with CDI off": (
        lambda h: h.install_driver(OPERATOR_DRIVER).install_operators_toolkit(CDI_OFF),
        *(f"{OPERATOR_DRIVER}/usr/lib64", OPERATOR_DRIVER, "envvar", None),
    ),
    "Operator with folders of its own": (
        operator_with_folders_of_its_own,
        *("/opt/nv/driver/usr/lib64", "/opt/nv/driver", CDI, "/opt/t/nvidia-cdi-hook"),
    ),
    "OpenShift": (openshift, f"{OPERATOR_DRIVER}/usr/lib64", OPERATOR_DRIVER, CDI, OPERATOR_HOOK),
    "GKE": (lambda h: h.install_driver(GKE, "lib64", "/"), f"{GKE}/lib64", "", "envvar", None),
    "GKE with the Operator": (
        lambda h: h.install_driver(GKE, "lib64", "/").install_operators_toolkit(
            folder=f"{GKE}/toolkit"
        ),
        *(f"{GKE}/lib64", "", CDI, f"{GKE}/toolkit/nvidia-cdi-hook"),
    ),
    "NVIDIA's runtime as containerd's default": (
        lambda h: host_toolkit(
            h, {"/etc/containerd/config.toml": 'default_runtime_name = "nvidia"'}
        ),
        *("/usr/lib64", "", "envvar", None),
    ),
    "NVIDIA's runtime as CRI-O's default": (
        lambda h: host_toolkit(h, {"/etc/crio/crio.conf.d/99.conf": 'default_runtime = "nvidia"'}),
        *("/usr/lib64", "", "envvar", None),
    ),
    "runc as the default": (
        lambda h: host_toolkit(h, {"/etc/containerd/config.toml": '# default_runtime = "nvidia"'}),
        *("/usr/lib64", "", "cdi-cri,envvar", HOST_HOOK),
    ),
    "a runtime that refuses the variable": (
        lambda h: host_toolkit(h, {HOST_CONFIG: NO_ENVVAR}),
        *("/usr/lib64", "", CDI, HOST_HOOK),
    ),
    "a toolkit before 1.16": (
        lambda h: h.install_driver().install_hook("/usr/bin/nvidia-ctk"),
        *("/usr/lib64", "", "cdi-cri,envvar", "/usr/bin/nvidia-ctk"),
    ),
    "Bottlerocket": (
        lambda h: host_toolkit(h, {HOST_CONFIG: NO_ENVVAR + MOUNTS}, folder=TESLA),
        *(f"/{TESLA}", "", "volume-mounts", None),
    ),
    "Talos": (
        lambda h: host_toolkit(h, {}, folder="usr/local/lib"),
        *("/usr/local/lib", "", "cdi-cri,envvar", HOST_HOOK),
    ),
}


@pytest.mark.parametrize("name", PLATFORMS)
def test_containers_get_the_driver_in_the_way_that_works_there(host, run, monkeypatch, name):
    stage, libraries, dev_root, strategies, hook = PLATFORMS[name]
    stage(host)
    loaded, delivery = [], host.delivery()
    monkeypatch.setattr(ctypes, "CDLL", loaded.append)

    delivery.load_library()
    response = serve(run, delivery)

    assert loaded == [str(host.path(libraries, f"libnvidia-ml.so.{VERSION}"))]
    assert strategies_of(response) == strategies
    assert {it.host_path.removesuffix(it.container_path) for it in response.devices} == {dev_root}
    driver_mounts = [it.host_path for it in response.mounts if "nvidia" in it.host_path]
    assert driver_mounts == ([GKE] if name == "GKE" else [])
    if hook:
        spec = host.spec()
        edits, (entry,) = spec["containerEdits"], spec["devices"]
        assert [it["hostPath"] for it in edits["mounts"]] == [f"{libraries}/libcuda.so.{VERSION}"]
        assert {it["path"] for it in edits["hooks"]} == {hook}
        nodes = edits["deviceNodes"] + entry["containerEdits"]["deviceNodes"]
        assert {it["hostPath"].removesuffix(it["path"]) for it in nodes} == {dev_root}


def test_explicit_settings_win(host, run):
    host.install_driver(OPERATOR_DRIVER).install_operators_toolkit()
    host.install_driver("/opt/driver", dev_root="/opt/nodes").install_hook("/opt/hook")
    roots = {"host_driver_root": Path("/opt/driver"), "host_dev_root": Path("/opt/nodes")}

    response = serve(run, host.delivery(Strategy.CDI_CRI, cdi_hook=Path("/opt/hook"), **roots))

    assert strategies_of(response) == "cdi-cri"
    assert response.devices[0].host_path == "/opt/nodes/dev/nvidiactl"
    edits = host.spec()["containerEdits"]
    assert edits["mounts"][0]["hostPath"].startswith("/opt/driver/")
    assert edits["hooks"][0]["path"] == "/opt/hook"


@pytest.mark.parametrize("is_mounted", [True, False])
def test_an_agent_that_does_not_see_the_host_takes_the_roots_as_given(host, run, is_mounted):
    root = host.install_driver(OPERATOR_DRIVER).path(OPERATOR_DRIVER)
    on_host = Path(OPERATOR_DRIVER) if is_mounted else root
    roots = {"driver_root": root if is_mounted else None, "host_driver_root": on_host}
    serve(run, host.delivery(Strategy.CDI_CRI, host_root=None, **roots))
    assert host.spec()["containerEdits"]["mounts"][0]["hostPath"].startswith(f"{on_host}/usr/")


def test_a_garbled_runtime_config_is_named(host, run):
    host_toolkit(host, {HOST_CONFIG: "mode: cdi"})
    assert f"the host's {HOST_CONFIG} is garbled" in run(host.delivery().check())


def is_waiting(run, delivery):
    return "waiting for the GPU Operator's toolkit" in (run(delivery.check()) or "")


@pytest.mark.parametrize(
    ("found", "files"),
    [
        (Presence.VALIDATING, {}),
        (Presence.LABELLED, {}),
        (Presence.UNKNOWN, {"/run/nvidia/validations/driver-ready": ""}),
        (Presence.UNKNOWN, {OPERATOR_HOOK: ""}),
    ],
)
def test_nothing_is_offered_while_a_toolkit_is_coming(host, run, found, files):
    delivery = with_files(host.install_driver(), files).delivery()
    delivery.note_operator(found)
    assert is_waiting(run, delivery)
    host.install_operators_toolkit()
    assert strategies_of(serve(run, delivery)) == CDI


@pytest.mark.parametrize("change", ["driver", "boot"])
def test_the_wait_ends_once_for_each_driver_and_boot(host, run, change):
    serve(run, host.install_driver().install_operators_toolkit().delivery())
    host.remove(TOOLKIT_READY)
    restarted = host.delivery()
    restarted.note_operator(Presence.VALIDATING)
    assert not is_waiting(run, restarted)

    if change == "driver":
        host.install_driver(version="590.1")
    else:
        host.write("/proc/sys/kernel/random/boot_id", "second")
    assert is_waiting(run, host.delivery())


@pytest.mark.parametrize(("found", "waits"), [(Presence.LABELLED, 0), (Presence.VALIDATING, 1)])
def test_only_a_validators_pod_is_awaited_for_ever(host, run, monkeypatch, found, waits):
    monkeypatch.setattr(gpu_operator, "VALIDATOR_SECONDS", 0)
    delivery = host.install_driver().delivery()
    delivery.note_operator(found)
    assert is_waiting(run, delivery) == waits


@pytest.mark.parametrize("has_toolkit", [True, False])
def test_an_operator_that_comes_later_is_awaited_only_without_a_toolkit(host, run, has_toolkit):
    delivery = (host_toolkit(host, {}) if has_toolkit else host.install_driver()).delivery()
    delivery.note_operator(Presence.ABSENT)
    serve(run, delivery)
    delivery.note_operator(Presence.VALIDATING)
    assert is_waiting(run, delivery) != has_toolkit


def test_while_the_operator_reinstalls_its_toolkit_no_other_strategy_is_tried(host, run):
    delivery = host_toolkit(host, {}).install_operators_toolkit().delivery()
    serve(run, delivery)
    host.remove(OPERATOR_TOOLKIT)
    assert f"is gone from the host's {OPERATOR_TOOLKIT}" in run(delivery.check())
    host.install_operators_toolkit()
    assert strategies_of(serve(run, delivery)) == CDI


@pytest.mark.parametrize(
    ("label", "app", "found"),
    [
        ("false", "web", Presence.ABSENT),
        ("true", "web", Presence.LABELLED),
        ("paused-for-driver-upgrade", "web", Presence.LABELLED),
        ("false", "nvidia-operator-validator", Presence.VALIDATING),
    ],
)
def test_the_signs_of_the_operator(label, app, found):
    labels = {"nvidia.com/gpu.deploy.container-toolkit": label}
    assert presence(labels, [{"metadata": {}}, {"metadata": {"labels": {"app": app}}}]) is found


def test_cdi_by_the_agents_choice_also_overrides_an_images_variable(host, run):
    response = serve(run, host.install_driver().install_operators_toolkit().delivery())
    assert response.envs["NVIDIA_VISIBLE_DEVICES"] == response.cdi_devices[0].name


def test_a_hosts_toolkit_serves_by_envvar_until_cdi_has_worked(host, run, monkeypatch):
    monkeypatch.setattr(ctk, "RETRY_SECONDS", 0)
    delivery = host_toolkit(host, {}).delivery()
    host.remove("/dev/nvidia-uvm")
    assert strategies_of(serve(run, delivery)) == "envvar"
    host.write("/dev/nvidia-uvm")
    assert strategies_of(serve(run, delivery)) == "cdi-cri,envvar"
    host.remove("/dev/nvidia-uvm")
    assert "/dev/nvidia-uvm" in run(delivery.check())


@pytest.mark.parametrize(("name", "node"), [("GKE", "nvidia-uvm"), ("no toolkit", "nvidiactl")])
def test_a_control_node_that_no_runtime_would_create_is_awaited(host, run, name, node):
    PLATFORMS[name][0](host).remove(f"/dev/{node}")
    assert f"/dev/{node} is missing" in run(host.delivery().check())


def test_the_folder_of_an_uninstalled_operator_holds_nothing_back(host, run):
    host.install_driver().install_operators_toolkit().remove("/run/nvidia")
    delivery = host.delivery()
    delivery.note_operator(Presence.ABSENT)
    assert not is_waiting(run, delivery)
