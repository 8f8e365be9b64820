"""The CPU, CUDA and HIP, behind one contract: load a kernel, run it and time it."""
