"""Hands a run's winners to IREE or to the user's program, and shows that they work there."""
