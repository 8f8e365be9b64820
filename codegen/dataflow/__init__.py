"""`dataflow` graphs in generic MLIR: reading one, lowering it to a kernel, and interpreting it."""
