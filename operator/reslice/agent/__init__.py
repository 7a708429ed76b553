"""The node process: NVML, actuator and device plugin."""
