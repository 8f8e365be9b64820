"""Sweep files, search, scheduling on Ray, export and the command line."""
