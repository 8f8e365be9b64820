"""Turns a sweep into its studies: one for each dispatch or kernel, size and card."""
