"""ResourceClaims and their pods, as they are written for NVIDIA's driver."""

OWN = "device.attributes['gpu.nvidia.com']"
SAME_GPU = {"matchAttribute": "gpu.nvidia.com/parentUUID"}


def devices(*expressions, cls="mig.nvidia.com", **fields):
    """A request's `exactly`, or with a name one of its `firstAvailable`."""
    selectors = [{"cel": {"expression": expression}} for expression in expressions]
    return {"deviceClassName": cls, "selectors": selectors, **fields}


def of_profile(profile, **fields):
    return devices(f"{OWN}.profile == '{profile}'", **fields)


def whole_gpus(*expressions, **fields):
    return devices(*expressions, cls="gpu.nvidia.com", **fields)


def claim_spec(*requests, **fields):
    """The requests are named r0, r1 and so on. A list stands for `firstAvailable`."""

    def request(name, asked):
        if isinstance(asked, list):
            options = [it | {"name": f"o{at}"} for at, it in enumerate(asked)]
            return {"name": name, "firstAvailable": options}
        return {"name": name, "exactly": asked}

    listed = [request(f"r{at}", asked) for at, asked in enumerate(requests)]
    return {"devices": {"requests": listed, **fields}}


def claim(name, *requests, namespace="default", **fields):
    return _object("ResourceClaim", name, namespace, claim_spec(*requests, **fields))


def template(name, *requests, namespace="default", **fields):
    spec = {"spec": claim_spec(*requests, **fields)}
    return _object("ResourceClaimTemplate", name, namespace, spec)


def sharing_config(**sharing):
    parameters = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig"}
    opaque = {"driver": "gpu.nvidia.com", "parameters": parameters | {"sharing": sharing}}
    return [{"opaque": opaque}]


def with_claims(pod, *sources):
    """Gives each container all of these claims or templates, as c0, c1 and so on."""
    names = [f"c{at}" for at in range(len(sources))]
    pod["spec"]["resourceClaims"] = [
        {"name": name, f"r{source['kind'][1:]}Name": source["metadata"]["name"]}
        for name, source in zip(names, sources, strict=True)
    ]
    for container in pod["spec"]["containers"]:
        container.setdefault("resources", {}).setdefault("claims", [{"name": n} for n in names])
    return pod


def _object(kind, name, namespace, spec):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": metadata, "spec": spec}
