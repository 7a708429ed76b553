"""Seeded runs of the planner, for comparing one commit's plans with another's."""
