# x != 0 over a long vector of i64: bound by memory.
input: nonzero.mlir
sizes: [{D: 16777216}]
budget: {trials: 20}
