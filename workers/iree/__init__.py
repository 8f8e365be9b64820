"""Runs, profiles and compares whole programs in IREE's runtime."""
