"""What the container runtime needs to give a container its devices. Start at delivery.py."""
