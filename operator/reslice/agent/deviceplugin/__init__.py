"""The device plugin, and what it asks of the kubelet. Start at plugin.py."""
