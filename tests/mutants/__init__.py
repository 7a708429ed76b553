"""Shows that the checks can fail, by removing each safety step in turn."""
