"""Kubernetes quantities, counted as the scheduler counts them."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache

from reslice.model.text import quoted

_QUANTITY = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+))(?:[eE]([+-]?\d+)|([KMGTPE]i|[numkMGTPE]))?")
_LARGEST_EXPONENT = 30
"""Beyond any node's size. Whoever creates a pod picks the exponent, so it must cost no time."""
_SCALES = {
    **{suffix: Fraction(1000) ** power for power, suffix in enumerate("num kMGTPE", -3)},
    **{f"{suffix}i": Fraction(1024) ** power for power, suffix in enumerate("KMGTPE", 1)},
}


def amounts(quantities: Mapping[str, object] | None) -> dict[str, int]:
    """Whole numbers, rounded up: millicores for CPU, plain units for the rest."""
    return {name: _amount(str(value), name == "cpu") for name, value in (quantities or {}).items()}


@lru_cache(maxsize=4096)
def _amount(text: str, milli: bool) -> int:
    match = _QUANTITY.fullmatch(text)
    if not match:
        raise ValueError(f"{quoted(text)} is not a quantity such as 2, 500m or 4Gi")
    exponent = max(-_LARGEST_EXPONENT, min(int(match[2] or 0), _LARGEST_EXPONENT))
    scale = Fraction(10) ** exponent * _SCALES[match[3] or " "]
    return math.ceil(Fraction(match[1]) * scale * (1000 if milli else 1))
