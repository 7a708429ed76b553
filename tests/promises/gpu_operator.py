"""The GPU Operator's clients of a node's GPUs, and what its driver manager does to their labels."""

EXPORTER, DCGM, DISCOVERY, NVSM = (
    f"nvidia.com/gpu.deploy.{name}"
    for name in ("dcgm-exporter", "dcgm", "gpu-feature-discovery", "nvsm")
)
PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
LABELS = {EXPORTER: "true", DCGM: "true", DISCOVERY: "true", PLUGIN: "true"}
UPGRADING = "paused-for-driver-upgrade"


class GpuOperator:
    """Its exporter holds every GPU, and follows its label as a DaemonSet's pod does."""

    def __init__(self, world, labels=LABELS, leaving_seconds=3):
        self._world, self._leaving_seconds = world, leaving_seconds
        self.pauses = []
        """When the exporter's label stopped being true, and when it was again, or None."""
        self.held_by_host = set()
        """GPUs that a client outside Kubernetes holds too."""
        self._is_running = False
        self.label(labels)
        self._follow()

    @property
    def labels(self):
        labels = self._world.node.raw["metadata"]["labels"].items()
        return {key: value for key, value in labels if key.startswith("nvidia.com/")}

    def label(self, labels):
        self._world.note("operator", f"labels {labels}")
        self._world.api.patch("nodes", self._world.node.name, {"metadata": {"labels": labels}})

    def begin_driver_upgrade(self, seen=None):
        """The manager reads the labels once, and then writes with no precondition."""
        self._seen = seen or self.labels
        self.label(
            {k: UPGRADING if v == "true" else f"{v}_{UPGRADING}" for k, v in self._seen.items()}
        )

    def end_driver_upgrade(self):
        self.label(self._seen)

    def _follow(self):
        now, machine = self._world.loop.now, self._world.node.hardware.machine
        is_wanted = self.labels.get(EXPORTER) == "true"
        is_paused = bool(self.pauses) and self.pauses[-1][1] is None
        if not is_wanted and not is_paused:
            self.pauses.append([now, None])
        if is_wanted and is_paused:
            self.pauses[-1][1] = now
        runs = is_wanted or (self._is_running and now < self.pauses[-1][0] + self._leaving_seconds)
        if runs != self._is_running:
            self._is_running = runs
            self._world.note("operator", f"the exporter {'starts' if runs else 'has gone'}")
            for gpu in range(len(self._world.node.hardware.gpus)):
                holds = runs or gpu in self.held_by_host
                (machine.attach_client if holds else machine.detach_client)(gpu)
        self._world.later(0.25, self._follow)
