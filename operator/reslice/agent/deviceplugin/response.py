"""The answer to the kubelet's `Allocate` for one container."""

from uuid import uuid4

from reslice.agent.runtime.delivery import Prepared
from reslice.agent.runtime.edits import edits_for
from reslice.agent.runtime.settings import Strategy
from reslice.kube.protos.deviceplugin_pb2 import ContainerAllocateResponse


def response_for(prepared: Prepared) -> ContainerAllocateResponse:
    edits, strategies = edits_for(prepared), prepared.platform.strategies
    response = ContainerAllocateResponse(envs=edits.variables)
    for mount in edits.mounts:
        response.mounts.add(**mount._asdict())
    for node, host_path in edits.nodes.items():
        response.devices.add(container_path=node, host_path=host_path, permissions="rw")
    if Strategy.CDI_ANNOTATIONS in strategies:
        # The kubelet merges the answers for a container's resources, one value per key.
        response.annotations[f"cdi.k8s.io/reslice_{uuid4()}"] = ",".join(edits.cdi_devices)
    for name in edits.cdi_devices if Strategy.CDI_CRI in strategies else ():
        response.cdi_devices.add(name=name)
    return response
