"""Getting dispatches out of IREE, and kernels back in."""
