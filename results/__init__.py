"""The store of a run, and its pandas tables."""
