"""Plays the agents and the scheduler on stored objects, until no further pod can be placed."""

from collections import Counter, defaultdict
from dataclasses import replace

from benchmarks.shapes import NOW, ago
from reslice.model.annotations import spec_patch, status_patch
from reslice.model.budgets import parse_budget
from reslice.model.layouts import Slice
from reslice.model.names import ASSIGNMENT_ANNOTATION
from reslice.model.nodes import parse_node
from reslice.model.pods import parse_pod
from reslice.model.policies import parse_policy
from reslice.model.shares import Tally, shape_of
from reslice.model.sharing import parse_sharing
from reslice.model.storage import parse_claim, parse_volume
from reslice.planning.gc_pause import gc_paused
from reslice.planning.plan import PlanCache, plan
from reslice.planning.sharing.grants import assignment_of
from reslice.planning.snapshot import Snapshot

MOST_ROUNDS = 8


@gc_paused()
def settle(kinds):
    """Edits the objects, which are by plural and name."""

    def parsed(plural, parse):
        return tuple(map(parse, kinds.get(plural, {}).values()))

    nodes = {name: parse_node(raw) for name, raw in kinds["nodes"].items()}
    pods = {name: parse_pod(raw) for name, raw in kinds["pods"].items()}
    snapshot = Snapshot(
        NOW.timestamp(),
        (),
        (),
        parsed("partitionpolicies", parse_policy),
        claims=parsed("persistentvolumeclaims", parse_claim),
        volumes=parsed("persistentvolumes", parse_volume),
        sharing=parsed("sharingpolicies", parse_sharing),
        budgets=parsed("poddisruptionbudgets", parse_budget),
    )
    cache = PlanCache()
    for _ in range(MOST_ROUNDS):
        snapshot = replace(snapshot, nodes=tuple(nodes.values()), pods=tuple(pods.values()))
        decided = plan(snapshot, cache)
        if not (decided.specs or decided.placements):
            return
        by_node = defaultdict(list)
        for placement in decided.placements:
            by_node[placement.node].append(placement)
            raw = kinds["pods"][placement.pod.name]
            _bind(raw, placement, nodes[placement.node])
            pods[placement.pod.name] = parse_pod(raw)
        for name in decided.specs.keys() | by_node.keys():
            spec = decided.specs.get(name, nodes[name].spec)
            _comply(kinds["nodes"][name], nodes[name], spec, by_node[name])
            nodes[name] = parse_node(kinds["nodes"][name])


def _bind(raw, placement, node):
    raw["spec"] |= {"nodeName": node.name, "schedulingGates": []}
    raw["status"] = {"phase": "Running", "startTime": ago(60)}
    if request := placement.pod.memory_request:
        assignment = assignment_of(request, node, placement.slices, placement.shares)
        raw["metadata"]["annotations"][ASSIGNMENT_ANNOTATION] = assignment.model_dump_json()


def _comply(raw, node, spec, placements):
    spec = replace(spec, reservations=tuple(r for r in spec.reservations if r.is_hold))
    old, allocatable = node.status, Counter()
    taken = {piece: it.pod.key for it in placements for piece in it.slices}
    granted = Counter()
    for grant in (grant for it in placements for grant in it.shares):
        granted[grant.place] += grant.shares
    states, holders, shares = defaultdict(dict), defaultdict(dict), defaultdict(dict)
    for gpu in old.gpus:
        states[gpu.index] = {}
        for instance in spec.layouts.get(gpu.index, old.states[gpu.index]):
            place, shape = Slice(gpu.index, instance), shape_of(spec.sharing, gpu, instance)
            holder = old.holders.get(gpu.index, {}).get(instance) or taken.get(place)
            is_used = holder or old.states[gpu.index].get(instance) == "used"
            states[gpu.index][instance] = "used" if is_used else "free"
            holders[gpu.index] |= {instance: holder} if holder else {}
            tally = old.shares.get(gpu.index, {}).get(instance)
            if shape.shares and (tally or place in granted or not is_used):
                used = granted[place] + (tally.used if tally else 0)
                shares[gpu.index][instance] = Tally(shape.resource, used, shape.size)
                allocatable[shape.resource] += shape.size
            else:
                allocatable[instance.resource] += instance not in spec.drains.get(gpu.index, ())
    status = replace(old, plan=spec.plan, states=states, holders=holders, shares=shares)
    notes = raw["metadata"]["annotations"]
    notes = notes | spec_patch(notes, spec) | status_patch(notes, status)
    raw["metadata"]["annotations"] = {key: text for key, text in notes.items() if text is not None}
    others = {name: n for name, n in raw["status"]["allocatable"].items() if "/" not in name}
    amounts = others | {name: str(count) for name, count in allocatable.items()}
    raw["status"] |= {"allocatable": amounts, "capacity": amounts}
