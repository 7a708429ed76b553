"""What a GPU can hold, by brute force on sets of slots. It shares no logic with the planner.

An instance is a pair of a profile's name and a start. Geometries are dicts of counts, or None.
"""

from collections import Counter
from functools import cache
from itertools import combinations

from reslice.model.families import family_of


@cache
def profiles_of(model):
    return {profile.name: profile for profile in family_of(model).profiles}


def places(model, name):
    profile = profiles_of(model).get(name)
    return [(name, start) for start in profile.starts] if profile else []


@cache
def buildable(model, layout):
    known = profiles_of(model)
    if any(tuple(instance) not in places(model, instance[0]) for instance in layout):
        return False
    names = [name for name, _ in layout]
    slots = [start + step for name, start in layout for step in range(known[name].size)]
    with_media = [name for name in names if "+me" in name]
    may_want_media = [name for name in names if not name.endswith("-me")]
    return (
        len(slots) == len(set(slots))
        and all(names.count(name) <= known[name].limit for name in names)
        and len(with_media) <= 1
        and (len(may_want_media) == 1 or not any(name.endswith(".all") for name in names))
    )


def allowed(model, geometries, layout):
    counts = Counter(name for name, _ in layout)
    return buildable(model, frozenset(layout)) and (
        geometries is None or any(counts <= Counter(geometry) for geometry in geometries)
    )


@cache
def every_layout(model):
    layouts = {frozenset(): frozenset()}  # With the slots that each takes.
    for name, profile in profiles_of(model).items():
        for place in places(model, name):
            slots = frozenset(range(place[1], place[1] + profile.size))
            layouts |= {
                old | {place}: taken | slots
                for old, taken in layouts.items()
                if taken.isdisjoint(slots) and buildable(model, old | {place})
            }
    return list(layouts)


def can_serve(model, geometries, gpus, wanted):
    """Whether a list of profiles fits on GPUs, each a triple of taken, idle and carvable."""

    def search(remaining, chosen):
        if not remaining:
            return True
        for at, (taken, idle, carvable) in enumerate(gpus):
            for place in places(model, remaining[0]):
                mine = chosen[at] | {place}
                if place in taken or place in chosen[at]:
                    continue
                fits = mine <= idle or (carvable and allowed(model, geometries, taken | mine))
                if fits and search(remaining[1:], (*chosen[:at], mine, *chosen[at + 1 :])):
                    return True
        return False

    return search(wanted, (frozenset(),) * len(gpus))


def fewest_destroyed(model, geometries, gpu, name):
    """To get one instance on one GPU. None if there is no way."""
    taken, idle, carvable = gpu
    if any(profile == name for profile, _ in idle):
        return 0
    costs = (
        len(idle) - count
        for count in range(len(idle), -1, -1)
        for kept in combinations(idle, count)
        for place in places(model, name)
        if carvable and place not in taken and allowed(model, geometries, {*taken, *kept, place})
    )
    return next(costs, None)
