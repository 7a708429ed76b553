"""One GPU, or a node's few: what may be carved, and what a slice costs. Start at `gpuinfo.py`."""
