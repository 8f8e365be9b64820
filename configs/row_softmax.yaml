# A softmax over each row of a 4096x1000 matrix.
input: row_softmax.mlir
budget: {trials: 30}
