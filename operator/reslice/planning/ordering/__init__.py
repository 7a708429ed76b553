"""Pods behind our gate: whose turn it is (`line.py`), and when they go (`gates.py`)."""
