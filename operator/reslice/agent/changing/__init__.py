"""Makes the GPUs match the spec without failing a pod. Start at changes.py.

handover.py holds the order of steps in which a device leaves the offer, and pausing.py gets other
clients out of the way of a mode switch.
"""
