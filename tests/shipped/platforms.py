"""The ways in which a node gets its driver and container toolkit, staged from their files."""

from tests.shipped import driver
from tests.shipped.commands import write
from tests.shipped.images import PAUSE
from tests.shipped.node import NAME

# The runtime calls a hook in the container's root. This one leaves a trace for `pods.py`.
_CDI_HOOK = "#!/bin/sh -e\ncat >/dev/null\ntouch dev/cdi-hook-ran\n"
_TOOLKIT_CONFIG = '[nvidia-container-runtime]\nmode = "cdi"\n'
_DRIVER_READY = """IS_HOST_DRIVER=false
NVIDIA_DRIVER_ROOT=/run/nvidia/driver
DRIVER_ROOT_CTR_PATH=/driver-root
NVIDIA_DEV_ROOT=/run/nvidia/driver
DEV_ROOT_CTR_PATH=/driver-root
"""


class HostDriver:
    """A driver in the host's own folders, with no toolkit that has a CDI hook."""

    cdi = False

    def __init__(self, cluster):
        self._node = cluster.node

    def install(self):
        root = driver.ROOT
        self._node.run("cp", "-a", f"{root}/usr", f"{root}/dev", "/")
        self._node.run("mount", "--bind", f"{root}/dev/gpus", "/dev/gpus")


class GpuOperator:
    """The GPU Operator's driver container, validator and toolkit, with CDI on."""

    cdi = True

    def __init__(self, cluster):
        self._cluster, self._node = cluster, cluster.node

    def install(self):
        """Add whatever is missing."""
        self.adopt_node()
        self.start_driver()
        self.start_toolkit()

    def adopt_node(self):
        operands = (f"nvidia.com/gpu.deploy.{it}=true" for it in ("driver", "container-toolkit"))
        self._cluster.kubectl(f"label node {NAME}", *operands)
        metadata = {"name": "validator", "namespace": "kube-system"}
        metadata["labels"] = {"app": "nvidia-operator-validator"}
        validator = {"containers": [{"name": "main", "image": PAUSE}]}
        self._cluster.apply(
            {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": validator}
        )

    def start_driver(self):
        if not self._node.path("/run/nvidia/driver/dev").exists():
            self.mount_driver_root()
        write(self._node.path("/run/nvidia/validations/driver-ready"), _DRIVER_READY)

    def start_toolkit(self):
        toolkit = self._node.path("/usr/local/nvidia/toolkit")
        write(toolkit / "nvidia-cdi-hook", _CDI_HOOK, 0o755)
        write(toolkit / ".config/nvidia-container-runtime/config.toml", _TOOLKIT_CONFIG)
        write(self._node.path("/run/nvidia/validations/toolkit-ready"), "")

    def mount_driver_root(self):
        self._node.run("mount", "--mkdir", "--bind", driver.ROOT, "/run/nvidia/driver")

    def unmount_driver_root(self):
        self._node.run("umount", "--lazy", "--recursive", "/run/nvidia/driver")
