"""How large reslice's annotations may be.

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


def stored_bytes(annotations: Mapping[str, str]) -> int:
    return sum(len((key + value).encode(errors="replace")) for key, value in annotations.items())
