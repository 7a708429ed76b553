"""Talking to the API server and the kubelet."""
