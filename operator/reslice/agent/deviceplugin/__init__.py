"""The back end that is a kubelet device plugin. Start at backend.py.

server.py and allocator.py answer the kubelet's calls, from what plugin.py keeps and choosing/
decides. withdrawal.py holds the order of steps in which a device leaves the offer.
"""
