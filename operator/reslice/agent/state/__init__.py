"""What the agent knows of each device: its use, health, shape and offer. Start at node.py."""
