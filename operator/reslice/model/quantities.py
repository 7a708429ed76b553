"""Kubernetes quantities, counted as the scheduler counts them."""

import re
from collections.abc import Mapping
from functools import lru_cache

from reslice.model.text import quoted

_QUANTITY = re.compile(
    r"([+-]?)(?=\.?\d)(\d*)\.?(\d*)(?:[eE]([+-]?\d+)|([KMGTPE]i)|([numkMGTPE]))?"
)
_LARGEST_EXPONENT = 30
"""Beyond any node's size. Whoever creates a pod picks the exponent, so it must cost no time."""
_POWERS_OF_TEN = {suffix: 3 * power for power, suffix in enumerate("num kMGTPE", -3)}
_POWERS_OF_TWO = {f"{suffix}i": 10 * power for power, suffix in enumerate("KMGTPE", 1)}


def amounts(quantities: Mapping[str, object] | None) -> dict[str, int]:
    """Whole numbers, rounded up: millicores for CPU, plain units for the rest."""
    total: dict[str, int] = {}
    add_amounts(total, quantities or {})
    return total


def add_amounts(total: dict[str, int], quantities: Mapping[str, object]) -> None:
    for name, quantity in quantities.items():
        total[name] = total.get(name, 0) + _amount(str(quantity), name == "cpu")


# Under a vertical autoscaler, few pods ask for the same memory.
@lru_cache(maxsize=1 << 15)
def _amount(text: str, milli: bool) -> int:
    match = _QUANTITY.fullmatch(text)
    if not match:
        raise ValueError(f"{quoted(text)} is not a quantity such as 2, 500m or 4Gi")
    sign, whole, fraction, exponent, binary, decimal = match.groups()
    number, power = int(sign + whole + fraction), 3 * milli - len(fraction)
    if binary:
        number <<= _POWERS_OF_TWO[binary]
    elif decimal:
        power += _POWERS_OF_TEN[decimal]
    elif exponent:
        power += max(-_LARGEST_EXPONENT, min(int(exponent), _LARGEST_EXPONENT))
    scale: int = 10 ** abs(power)
    return number * scale if power >= 0 else -(-number // scale)
