"""Shared devices: which policy applies, and which shares a pod gets. Start at `stock.py`."""
