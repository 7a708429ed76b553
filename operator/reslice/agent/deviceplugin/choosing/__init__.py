"""Which devices a container gets. Pure decisions. Start at steering.py."""
