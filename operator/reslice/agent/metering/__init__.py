"""Who uses how much of each GPU, and what happens to those who use too much. Start at meter.py."""
