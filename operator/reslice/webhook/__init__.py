"""The admission webhook: translates requests by memory, and gates pods for the planner."""
