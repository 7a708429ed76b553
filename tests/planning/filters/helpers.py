"""Filters over parsed objects, with what the planner would work out for them."""

from collections import Counter

from reslice.planning.filters import Filters


def filters_for(candidates, **cluster):
    spare = {node.name: Counter(node.allocatable) for node in candidates}
    for pod in cluster["pods"]:
        if pod.node in spare and not pod.finished:
            spare[pod.node].subtract(pod.requests)
    return Filters(candidates, list(spare.values()), **cluster)


def positions(nodes):
    return [position for position in range(nodes.bit_length()) if nodes >> position & 1]
