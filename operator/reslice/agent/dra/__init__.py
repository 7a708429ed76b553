"""Hands devices to the kubelet through Dynamic Resource Allocation.

backend.py      Implements `Backend`: which placements are open
pools.py        Keeps the node's ResourceSlices as they should be
claims.py       Which claims the node's pods have
preparing.py    When a claim is ready, and the record of those that are prepared
server.py       The kubelet's calls, which the loop's passes answer
specs.py        A prepared claim's CDI spec
evidence.py     Signs that pods would start without their devices
relay.py        The part in the keeper
"""
