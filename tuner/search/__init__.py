"""Chooses the next config of a study, and learns from earlier searches."""
