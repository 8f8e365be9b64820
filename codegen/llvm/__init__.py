"""Writing LLVM IR with llvmlite, and compiling it for each target."""
