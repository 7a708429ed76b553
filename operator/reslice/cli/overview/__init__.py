"""What `reslice status` finds out, and how it shows that."""
