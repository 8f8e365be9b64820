"""Devices, checking, timing and the child processes in which candidates run."""
