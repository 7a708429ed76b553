"""The webhook behind the real API server, under its shipped account. No planner runs."""

import pytest

from reslice.model.pods import parse_pod
from reslice.sandbox import deployment
from reslice.sandbox.client import ApiError
from tests.support import builders
from tests.support.stage import stage_on

pytestmark = pytest.mark.cluster

MEMORY = "reslice.dev/gpu-memory"


def test_memory_becomes_a_slice_or_a_refusal(plane):
    deployment.install(plane)
    with stage_on(plane) as stage:
        node = builders.node("webhook-a100", "", model="NVIDIA A100-SXM4-80GB")
        del node["metadata"]["uid"]
        plane.client.post("/api/v1/nodes", node)
        stage.stack.callback(plane.remove_node, "webhook-a100")
        stage.policy()
        stage.start_webhook()
        small = parse_pod(stage.wish("small", {MEMORY: "8Gi"}))
        assert (small.slices, small.queued) == ({"1g.10gb": 1}, True)
        with pytest.raises(ApiError, match="largest on offer to this pod is 80640 MiB"):
            stage.wish("large", {MEMORY: "100Gi"})
