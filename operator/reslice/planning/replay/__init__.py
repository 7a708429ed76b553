"""Replays a trace through `plan()` and a modelled scheduler, kubelet and agent, in virtual time."""
