"""The node process. Start at loop.py.

driver.py leads to the GPUs, plugin.py to the kubelet, and cluster.py to the API server.
handover.py holds the order of steps in which a device leaves the offer.
"""
