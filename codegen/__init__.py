"""Dispatches, their importers, the kernel generators and the compilers for each target."""
