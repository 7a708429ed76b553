"""The files that a real node starts from: its configuration and its only image."""

import hashlib
import io
import json
import platform
import tarfile
from pathlib import Path

IMAGE = "localhost/busybox:test"  # Also serves as the pause image.
END_OF_ENVIRONMENT = "end of environment"
# Prints the environment, then runs the container's `args`, or else sleeps. As PID 1 it would
# ignore SIGTERM without the trap, and every deletion would take the whole grace period.
ENTRYPOINT = f'trap exit TERM; env; echo {END_OF_ENVIRONMENT}; "$@" & wait $!'

CONTAINERD = """version = 2
root = "/var/lib/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
enable_cdi = true
cdi_spec_dirs = ["{root}/cdi"]
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni = {{ bin_dir = "{root}/cni", conf_dir = "{root}/cni" }}
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "native"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = "{root}/runc" }}
"""
# Only gid 0 is mapped, so devpts cannot be mounted with the default gid=5.
RUNC = """#!/bin/sh
for arg; do
  [ "$last" != --bundle ] || sed -i 's/,"gid=5"//' "$arg/config.json"
  last=$arg
done
exec runc "$@"
"""
# Reports an address and sets nothing up: enough for pods without hostNetwork to start.
CNI = """#!/bin/sh
cat >/dev/null
echo '{"cniVersion":"0.3.1","interfaces":[{"name":"eth0","sandbox":"none"}],
"ips":[{"version":"4","interface":0,"address":"203.0.113.2/24"}]}'
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "featureGates": {"KubeletInUserNamespace": True},
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "enableServer": False,
    "healthzPort": 0,
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "oomScoreAdj": 0,
    "makeIPTablesUtilChains": False,
    "failSwapOn": False,
    "localStorageCapacityIsolation": False,
    "evictionHard": {"memory.available": "0%"},
    "imageGCHighThresholdPercent": 100,
    "resolvConf": "",
    "volumePluginDir": "/var/lib/kubelet/volume-plugins",
}


def write_files(root: Path, busybox: Path, kubelet_config: dict) -> None:
    for directory in ("kubelet", "pods", "cni", "cdi"):
        (root / directory).mkdir()
    (root / "kubelet.json").write_text(json.dumps(KUBELET | kubelet_config))
    (root / "containerd.toml").write_text(CONTAINERD.format(root=root, image=IMAGE))
    (root / "cni/none.conf").write_text('{"cniVersion":"0.3.1","name":"none","type":"loopback"}')
    for path, script in (("runc", RUNC), ("cni/loopback", CNI)):
        (root / path).write_text(script)
        (root / path).chmod(0o755)
    (root / "image.tar").write_bytes(_image(busybox.read_bytes()))


def _image(busybox: bytes) -> bytes:
    layer = _tar({"bin/busybox": busybox}, links=("bin/sh", "bin/env", "bin/sleep", "bin/true"))
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {
            "Env": ["PATH=/bin"],
            "Entrypoint": ["sh", "-c", ENTRYPOINT, "sh"],
            "Cmd": ["sleep", "1d"],
        },
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    files = {"manifest.json": manifest, "config.json": config}
    return _tar({"layer.tar": layer} | {k: json.dumps(v).encode() for k, v in files.items()})


def _tar(files: dict[str, bytes], links: tuple[str, ...] = ()) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size, info.mode = len(data), 0o755
            tar.addfile(info, io.BytesIO(data))
        for name in links:
            info = tarfile.TarInfo(name)
            info.type, info.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(info)
    return buffer.getvalue()
