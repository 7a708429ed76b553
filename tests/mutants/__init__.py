"""Shows that the checks of the promises can fail."""
