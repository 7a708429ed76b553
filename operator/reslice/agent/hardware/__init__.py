"""Reads and changes the GPUs through NVML. Start at driver.py."""
