"""Shared devices: which policies apply on a node, what is left there, and what a pod gets."""
