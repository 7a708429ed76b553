"""Which shares a container gets, and which it must not be given."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from reslice.agent.state.offers import Offer
from reslice.model.shares import Packing, Rule, rule_for, uuid_of
from reslice.model.text import counted, listed


class Stock(NamedTuple):
    offer: Offer
    free: Sequence[str]
    """Its available IDs, the required ones first."""
    required: int


def rule_of(offer: Offer, rules: Iterable[Rule]) -> Rule | None:
    rule = rule_for(rules, offer.place)
    return rule if rule and rule.resource_name == offer.resource else None


def _meaning(resource: str, rules: Iterable[Rule]) -> Rule | None:
    """A rule that tells the resource's unit. Any will do: those of one name agree on it."""
    return next((rule for rule in rules if rule.resource_name == resource), None)


def is_too_small(offer: Offer, rules: Sequence[Rule]) -> bool:
    """Whether the device keeps an old shape, with smaller shares than its name now promises."""
    shape, rule = offer.shape, rule_of(offer, rules)
    if not shape.mib:
        return False
    if rule is None and offer.resource == offer.place.instance.resource:
        return shape.shares > 1
    if not (current := rule or _meaning(offer.resource, rules)):
        return False
    if current.replicas:
        return shape.by_memory or shape.shares > current.replicas
    return shape.mib < (current.share_mib or 0)


def flaw(ids: Collection[str], offers: Mapping[str, Offer], rules: Sequence[Rule]) -> str | None:
    """Why these are less than their container asked for. `offers` are by UUID."""
    taken = [(offers[uuid], count) for uuid, count in Counter(map(uuid_of, ids)).most_common()]
    for offer, count in taken:
        current = _meaning(offer.resource, rules)
        if count > 1 and (not offer.shape.by_memory or (current and current.replicas)):
            return (
                f"{len(ids)} x {offer.resource} must be as many different devices, but only "
                f"{counted(len(taken), 'device')} on this node can take the pod; "
                "a second time slice of one device adds nothing"
            )
        is_split = offer.shape.by_memory and len(taken) > 1 and count < offer.shape.size
        if is_split and not _may_split(offer, rules):
            return (
                f"no one device on this node has room for {len(ids)} x {offer.resource} "
                f"({len(ids) * offer.shape.mib} MiB); they would be split as "
                f"{listed((count for _, count in taken), separator=' + ')}, "
                "which the SharingPolicy does not allow"
            )
    return None


def fits(stocks: Sequence[Stock], size: int, rules: Sequence[Rule]) -> Iterator[list[str]]:
    """Ways to give `size` shares without splitting them, best first. Ties keep their order."""
    ranked = sorted(stocks, key=lambda stock: (not stock.required, _rank(stock, rules)))
    for stock in ranked:
        yield list(stock.free[:size])
    yield [stock.free[0] for stock in ranked if not stock.offer.shape.by_memory][:size]
    idle = [stock for stock in ranked if len(stock.free) == stock.offer.shape.size]
    for shares in dict.fromkeys(len(stock.free) for stock in idle):
        yield [id_ for stock in idle if len(stock.free) == shares for id_ in stock.free][:size]


def scattered(stocks: Sequence[Stock], size: int, rules: Sequence[Rule]) -> list[str]:
    """On as few devices as will do. The last part goes where the policy's placement says."""
    chosen = [id_ for stock in stocks for id_ in stock.free[: stock.required]]
    left = sorted(stocks, key=lambda s: (not _may_split(s.offer, rules), -len(s.free)))
    while left and (missing := size - len(chosen)) > 0:
        roomy = (s for s in left if len(s.free) - s.required >= missing)
        last = [stock for stock in roomy if _may_split(stock.offer, rules)]
        stock = min(last, key=lambda s: (not s.required, _rank(s, rules)), default=left[0])
        chosen += stock.free[stock.required :][:missing]
        left.remove(stock)
    return chosen


def by_placement(stocks: Iterable[Stock], rules: Sequence[Rule]) -> list[Stock]:
    return sorted(stocks, key=lambda stock: _rank(stock, rules))


def _may_split(offer: Offer, rules: Iterable[Rule]) -> bool:
    rule = rule_of(offer, rules)
    return bool(rule and rule.allow_splitting and offer.shape.by_memory)


def _rank(stock: Stock, rules: Iterable[Rule]) -> tuple[float, int]:
    rule, free = rule_of(stock.offer, rules), len(stock.free)
    used = 1 - free / stock.offer.shape.size
    return (-used, free) if rule and rule.placement is Packing.PACK else (used, -free)
