"""The parts of gpu.py: what is packed for a bare GPU machine, and what runs there."""
