"""Guesses which shares the bound pods hold, on a node where no agent has counted them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from reslice.model.annotations import State
from reslice.model.layouts import Instance, Slice, in_order
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.shares import Shape, Tally, shape_of
from reslice.planning.sharing.policies import SharingIndex


def with_tallies(node: Node, bound: Sequence[Pod], sharing_index: SharingIndex) -> Node:
    """Fill in the shares that `bound` hold. The same object if there is nothing to guess."""
    status = node.status
    if status.shares or not bound or not (rules := sharing_index.of(node).rules):
        return node
    shapes = {
        Slice(gpu.index, instance): shape_of(rules, gpu, instance)
        for gpu in status.gpus
        for instance in in_order(status.states.get(gpu.index, ()))
        if status.states[gpu.index][instance] == State.USED
    }
    holders = {place: status.holders.get(place.gpu, {}).get(place.instance) for place in shapes}
    shares: dict[int, dict[Instance, Tally]] = {}
    for resource in dict.fromkeys(rule.resource_name for rule in rules):
        asked = {p.key: n for p in bound if p.admitted and (n := p.requests.get(resource))}
        devices = {
            place: shape
            for place, shape in shapes.items()
            if shape.resource == resource and (holders[place] in asked or not holders[place])
        }
        used = _spread(asked, devices, holders)
        for place, shape in devices.items():
            if shape.shares and (used[place] or holders[place]):
                tally = Tally(resource, used[place], shape.shares)
                shares.setdefault(place.gpu, {})[place.instance] = tally
    return replace(node, status=replace(status, shares=shares)) if shares else node


def _spread(
    asked: Mapping[str, int], devices: Mapping[Slice, Shape], holders: Mapping[Slice, str | None]
) -> Counter[Slice]:
    """Named holders go first, to their own devices. The others spread, which promises least."""
    used: Counter[Slice] = Counter()
    named = set(holders.values())
    for pod in sorted(asked, key=lambda pod: (pod not in named, -asked[pod], pod)):
        missing = asked[pod]
        for *_, place in sorted((holders[place] != pod, used[place], place) for place in devices):
            shape = devices[place]
            taken = min(missing, shape.size - used[place], missing if shape.by_memory else 1)
            used[place] += taken
            missing -= taken
    return used
