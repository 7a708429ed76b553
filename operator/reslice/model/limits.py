"""How large reslice's annotations may be, and how complex a pod.

The API server refuses a write that takes all of a Node's annotations, keys included, past 256 KiB.
Planner and agent cannot see each other's next write, so each keeps to a share of its own.
"""

from collections.abc import Mapping

STATUS_BYTES = 112 << 10
RESERVATIONS_BYTES = 64 << 10
"""The rest of a spec takes under 400 bytes for each GPU."""

# In characters, of one annotation. Decoded values are cached by their text, padding and all.
MAX_PLAN_ID = 64
MAX_MESSAGE = 400
SHORT_MESSAGE = 80
MAX_NOMINATION = 512
MAX_LAYOUT = MAX_POLICY = 2 << 10
MAX_HOLDERS = 16 << 10
MAX_REQUEST = 16 << 10
MAX_ASSIGNMENT = 64 << 10
MAX_SHARING = 24 << 10
MAX_ANNOTATION = STATUS_BYTES

MAX_SHARED_RESOURCES = 64

# Of one pod. The API server sets none of these, and each entry is judged against every node or pod.
MAX_RESOURCES = 64
MAX_POD_TERMS = 64
MAX_LABEL_REQUIREMENTS = 256
MAX_LABEL_VALUES = 10_000
MAX_TOLERATIONS = 256
MAX_HOST_PORTS = 256
MAX_CLAIMS = 256

MAX_EXPECTED_PODS = 4096
"""Of one Workload or PodGroup. A number in a field costs its author nothing."""
MAX_ALL_EXPECTED_PODS = 50_000


def first_excess(*sizes: tuple[int, int, str]) -> str | None:
    """Say which limit a pod is past. Each size is a count, its limit, and what is counted."""
    for count, limit, things in sizes:
        if count > limit:
            return f"It has {count:,} {things}, and reslice plans for at most {limit:,}."
    return None


def stored_bytes(annotations: Mapping[str, str]) -> int:
    return sum(len((key + value).encode(errors="replace")) for key, value in annotations.items())
