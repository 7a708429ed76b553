"""Makes the GPUs match the spec without failing a pod. Start at changes.py.

handover.py holds the order of steps in which a device leaves the offer.
"""
