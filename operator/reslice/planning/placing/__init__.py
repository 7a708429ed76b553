"""Gives waiting pods a place among all nodes, or holds one. Start at `serving.py`."""
