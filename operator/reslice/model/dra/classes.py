"""The DeviceClasses that reslice brings: NVIDIA's two, and one for each profile's resource name."""

from reslice.model.dra import API_VERSION, DRIVER
from reslice.model.profiles import WHOLE_GPU, resource_of
from reslice.model.records import Json

GPU_CLASS, MIG_CLASS = "gpu.nvidia.com", "mig.nvidia.com"

_OWN = f"device.attributes['{DRIVER}']"


def nvidia_classes() -> list[Json]:
    return [_class(GPU_CLASS, "type == 'gpu'", WHOLE_GPU), _class(MIG_CLASS, "type == 'mig'")]


def profile_class(profile: str) -> Json:
    """It lets the scheduler serve a plain request for that profile through DRA."""
    resource = resource_of(profile)
    return _class(f"{resource.partition('/')[2]}.reslice.dev", f"profile == '{profile}'", resource)


def _class(name: str, test: str, resource: str = "") -> Json:
    # A whole GPU has no `profile`, and one error would end the scheduler's whole search.
    guard = f"{_OWN}.type == 'mig' && " if test.startswith("profile") else ""
    expression = f"device.driver == '{DRIVER}' && {guard}{_OWN}.{test}"
    spec: Json = {"selectors": [{"cel": {"expression": expression}}]}
    return {
        "apiVersion": API_VERSION,
        "kind": "DeviceClass",
        "metadata": {"name": name},
        "spec": spec | ({"extendedResourceName": resource} if resource else {}),
    }
