"""Objects from saved files or a live cluster, and the snapshot that they make."""
