"""What users read: why a pod waits (`reasons.py`), and the status of each policy."""
