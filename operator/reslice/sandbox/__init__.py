"""A local cluster with simulated GPUs, for the demo and the tests."""
