# Attention in f16: 32 heads of 128, over a sequence of 2048.
# It is sized for a GPU, where the extra `triton` adds a fused kernel to IREE's own.
input: attention.mlir
budget: {trials: 30}
