"""The ways in which the GPUs at hand could meet a pod's claims, the preferred first.

A claim names devices by selectors, and may leave the profile open. The least that will do is
preferred, and the first of `firstAvailable` before that.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, product
from typing import NamedTuple

from reslice.model.dra import DRIVER
from reslice.model.dra.classes import GPU_CLASS, MIG_CLASS
from reslice.model.dra.descriptions import Description
from reslice.model.dra.devices import device_of, profiles_of
from reslice.model.dra.selections import Part, Request, Selection
from reslice.model.dra.selectors import SelectorError, selects, tells_gpus_apart
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE
from reslice.model.neighbours.dra import DeviceClaim, DeviceClass, SubRequest, refusal_of
from reslice.model.profiles import compute_slices, variant
from reslice.model.text import printable
from reslice.planning.memo import Memo

MOST_SELECTIONS = 12
"""For each model of GPU: so many with the least profiles, and so many with any."""

Described = tuple[Gpu, Description]


class NotServedError(Exception):
    """Says why nothing is carved for a claim."""


class _Option(NamedTuple):
    selectors: tuple[str, ...]
    amount: int


class Ask(NamedTuple):
    """One request of a claim."""

    options: tuple[_Option, ...]
    tie: int = -1
    """Equal for the requests of one pod that constraints tie together. -1 if none does."""
    match: tuple[str, ...] = ()


class Fleet:
    """The GPUs that are served through DRA."""

    def __init__(self, gpus: Iterable[Described]) -> None:
        self._by_model: dict[object, list[Described]] = {}
        for gpu, description in gpus:
            model = gpu.model, gpu.memory_mib, gpu.grid, description.board
            self._by_model.setdefault(model, []).append((gpu, description))
        self._profiles = Memo(self._suitable_profiles)
        self._selections = Memo(self._selections_for)

    def asks_of(
        self, claims: Sequence[DeviceClaim], classes: Mapping[str, DeviceClass]
    ) -> tuple[Ask, ...]:
        """Leaves out the requests that are for other drivers. Raises NotServedError."""
        asks: list[Ask] = []
        for claim in claims:
            ours = {
                request.name: tuple(options)
                for request in claim.requests
                if (options := [o for it in request.options if (o := self._option(it, classes))])
            }
            if ours and (refusal := refusal_of(claim.config)):
                raise NotServedError(refusal)
            asks += _tied(claim, ours, first_tie=len(asks))
        return tuple(asks)

    def selections(self, asks: tuple[Ask, ...]) -> tuple[Selection, ...]:
        """Raises NotServedError if there is none."""
        for ask in asks:
            if not any(any(self._by_model_for(option)) for option in ask.options):
                wanted = " && ".join(ask.options[0].selectors[1:] or ask.options[0].selectors)
                raise NotServedError(f"no GPU has or could have a device with {printable(wanted)}")
        if not (found := self._selections[asks]):
            raise NotServedError("no one model of GPU suits all of its requests")
        return found

    def _option(self, request: SubRequest, classes: Mapping[str, DeviceClass]) -> _Option | None:
        name = request.device_class_name
        is_nvidias, device_class = name in (GPU_CLASS, MIG_CLASS), classes.get(name)
        if is_nvidias and not device_class:
            raise NotServedError(f"the DeviceClass {name} does not exist")
        if not device_class or request.admin_access:  # Such a request takes no device from anyone.
            return None
        if not (is_nvidias or self._is_ours(device_class)):
            return None
        if refusal := refusal_of(device_class.spec.config):
            raise NotServedError(refusal)
        if request.allocation_mode != "ExactCount":
            raise NotServedError(
                f"reslice does not plan for allocationMode {request.allocation_mode}"
            )
        return _Option((*device_class.expressions, *request.expressions), max(request.count, 1))

    def _is_ours(self, device_class: DeviceClass) -> bool:
        try:
            return any(self._by_model_for(_Option(device_class.expressions, 1)))
        except NotServedError:
            if any(DRIVER in expression for expression in device_class.expressions):
                raise
            return False

    def _by_model_for(self, option: _Option) -> list[list[str]]:
        """Returns the suitable profiles of each model, the least first."""
        found = self._profiles[option.selectors]
        if isinstance(found, str):
            raise NotServedError(found)
        return found

    def _suitable_profiles(self, selectors: tuple[str, ...]) -> list[list[str]] | str:
        """An error counts only if nothing suits: the device at fault may never be on offer."""
        errors = []

        def suits(gpus: Sequence[Described], profile: str) -> bool:
            devices = filter(None, (device_of(*each, profile) for each in gpus))
            try:
                return any(selects(selectors, device) for device in devices)
            except SelectorError as error:
                errors.append(str(error))
                return False

        judged = None if any(map(tells_gpus_apart, selectors)) else 1
        found = [
            [it for it in _least_first(gpus[0][0]) if suits(gpus[:judged], it)]
            for gpus in self._by_model.values()
        ]
        return errors[0] if errors and not any(found) else found

    def _selections_for(self, asks: tuple[Ask, ...]) -> tuple[Selection, ...]:
        """Like requests get like devices, or their combinations would be too many."""
        distinct = list(dict.fromkeys(ask.options for ask in asks))
        ranked = []
        for model in range(len(self._by_model)):
            # The larger profiles of a first choice must not crowd out the least of a later one.
            for each in (1, None):
                ways = [self._requests(options, model, each) for options in distinct]
                for way in islice(product(*ways), MOST_SELECTIONS):
                    chosen = dict(zip(distinct, (request for _, request in way), strict=True))
                    compute = sum(compute_slices(it.profile) * it.amount for _, it in way)
                    ranked.append(([rank for rank, _ in way], compute, _selection(asks, chosen)))
        ranked.sort(key=lambda way: way[:2])
        return tuple(dict.fromkeys(selection for *_, selection in ranked))

    def _requests(
        self, options: Sequence[_Option], model: int, each: int | None
    ) -> list[tuple[int, Request]]:
        """Returns so many profiles of each option, the least first, after the option's rank."""
        return [
            (rank, Request(profile, option.amount, option.selectors))
            for rank, option in enumerate(options)
            for profile in self._by_model_for(option)[model][:each]
        ]


def _least_first(gpu: Gpu) -> list[str]:
    def size(profile: str) -> tuple[bool, int, int, bool]:
        slots = gpu.grid.by_name[profile].size if gpu.grid and profile != WHOLE.profile else 0
        return profile == WHOLE.profile, compute_slices(profile), slots, bool(variant(profile))

    return sorted(profiles_of(gpu), key=size)


def _tied(claim: DeviceClaim, ours: Mapping[str, tuple[_Option, ...]], first_tie: int) -> list[Ask]:
    """A constraint on one of a request's `firstAvailable` is taken to hold for all of them."""
    groups: list[tuple[set[str], set[str]]] = []
    for constraint in claim.constraints:
        named = {name.partition("/")[0] for name in constraint.requests or ours} & ours.keys()
        if named and not constraint.match_attribute:
            raise NotServedError("reslice plans for no constraint but matchAttribute")
        joined = [it for it in groups if it[0] & named]
        match = {constraint.match_attribute}.union(*(match for _, match in joined))
        groups = [it for it in groups if it not in joined]
        groups += [(named.union(*(names for names, _ in joined)), match)] if named else []
    ties = {
        name: (first_tie + at, tuple(sorted(match)))
        for at, (names, match) in enumerate(groups)
        for name in names
    }
    return [Ask(options, *ties.get(name, (-1, ()))) for name, options in ours.items()]


def _selection(asks: Sequence[Ask], chosen: Mapping[tuple[_Option, ...], Request]) -> Selection:
    """The tied requests come first, since they have fewer places."""
    parts: dict[tuple[int, tuple[str, ...]], list[Request]] = {}
    for ask in sorted(asks, key=lambda ask: ask.tie < 0):
        parts.setdefault((ask.tie, ask.match), []).append(chosen[ask.options])
    return Selection(tuple(Part(tuple(requests), match) for (_, match), requests in parts.items()))
