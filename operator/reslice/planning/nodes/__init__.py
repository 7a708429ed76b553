"""One node: as it is found (`observed.py`), and as a plan fills it (`nodeinfo.py`)."""
