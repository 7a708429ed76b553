"""Carves NVIDIA GPUs into the MIG slices that pending pods ask for."""
