"""Clocks, and the statistics of timings. Nothing here knows a device."""
