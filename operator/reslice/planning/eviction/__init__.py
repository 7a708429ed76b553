"""Opens a place for a waiting pod by evicting others. Start at `evictor.py`."""
