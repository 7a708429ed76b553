"""Pure decisions: a snapshot goes in, a plan comes out."""
