"""Dynamic Resource Allocation, under the names of NVIDIA's driver.

descriptions.py   What NVML says of a GPU beyond `Gpu`, and the annotation that carries it
devices.py        A placement as a device: its name, attributes and capacity
slices.py         A GPU as ResourceSlices
classes.py        The DeviceClasses that reslice brings
pod_claims.py     The ResourceClaims that a pod names. `neighbours/dra.py` has the objects
selectors.py      Evaluates CEL selectors
selections.py     What a pod's claims ask of a node's GPUs
"""

DRIVER = "gpu.nvidia.com"
API_GROUP = "resource.k8s.io"
API_VERSION = f"{API_GROUP}/v1"
