"""Makes the GPUs match the spec without failing a pod. Start at changes.py.

jobs.py works out what each GPU needs, and pausing.py gets other clients out of the way of a mode
switch.
"""
