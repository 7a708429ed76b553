"""The cluster process: watch, plan, write."""
