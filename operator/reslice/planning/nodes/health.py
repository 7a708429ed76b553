"""A node's hardware faults in words."""

from reslice.model.annotations import PREFIX
from reslice.model.nodes import Node
from reslice.model.text import listed


def gpus_out_of_use(node: Node) -> set[int]:
    return {fault.gpu for fault in node.status.faults if fault.instance is None}


def faults_in_words(node: Node) -> dict[int, str]:
    """By GPU, with how to clear them."""
    broken, words = gpus_out_of_use(node), {}
    for gpu in sorted({fault.gpu for fault in node.status.faults}):
        faults = listed(dict.fromkeys(str(f) for f in node.status.faults if f.gpu == gpu), 3)
        extent = "it is out of use" if gpu in broken else "part of it is out of use"
        words[gpu] = (
            f"{extent} after {faults}, until the node reboots or its annotation "
            f"{PREFIX}spec-clear-faults-{gpu} gets a new value"
        )
    return words
