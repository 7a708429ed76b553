"""The hardware of a node with NVIDIA's driver, through NVML. Start at driver.py."""
