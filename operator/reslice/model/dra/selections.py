"""One way to meet a pod's claims: a profile for each request, and the GPUs that it may lie on."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from reslice.model.dra.descriptions import Description, DraStatus
from reslice.model.dra.devices import Attribute, device_of
from reslice.model.dra.selectors import SelectorError, selects
from reslice.model.hardware import Gpu


class Request(NamedTuple):
    profile: str
    amount: int
    selectors: tuple[str, ...] = ()
    """The CEL expressions of its class, and then its own."""

    def suits(self, gpu: Gpu, description: Description) -> bool:
        device = device_of(gpu, description, self.profile)
        try:
            return device is not None and selects(self.selectors, device)
        except SelectorError:
            return False


class Part(NamedTuple):
    """Requests that constraints tie together, or all those that none does."""

    requests: tuple[Request, ...]
    match: tuple[str, ...] = ()
    """The attributes that all of their devices must have in common."""

    def gpu_groups(self, gpus: Sequence[Gpu], dra: DraStatus) -> list[list[int]]:
        """Returns each set of GPUs that suit every request, and over which its devices may lie."""
        groups: dict[tuple[Attribute | None, ...], list[int]] = {}
        for gpu in gpus:
            description = dra.gpus.get(gpu.index)
            if description is None or not all(it.suits(gpu, description) for it in self.requests):
                continue
            devices = filter(None, (device_of(gpu, description, r.profile) for r in self.requests))
            values, *others = {tuple(map(device.attribute, self.match)) for device in devices}
            if not others and None not in values:
                groups.setdefault(values, []).append(gpu.index)
        return list(groups.values())


class Selection(NamedTuple):
    parts: tuple[Part, ...]
    """With none, it stands for a plain request that counts on an init container's devices."""
    node: str = ""
    """Where another of the pod's claims is allocated already."""

    @property
    def as_one_part(self) -> Part:
        """A stricter form, for those who look for space without placing part by part."""
        requests = tuple(request for part in self.parts for request in part.requests)
        return Part(requests, tuple(dict.fromkeys(it for part in self.parts for it in part.match)))

    @property
    def wanted(self) -> dict[str, int]:
        return counts_of(self.as_one_part.requests)


def counts_of(requests: Iterable[Request]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for request in requests:
        counts[request.profile] += request.amount
    return dict(counts)
