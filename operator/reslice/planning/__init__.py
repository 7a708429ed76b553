"""Pure decisions: a snapshot goes in, a plan comes out. Start at `plan.py`.

docs/architecture.md has the map of this package, and docs/planning.md the rules for users.
"""
