"""Reads and validates sweep files."""
