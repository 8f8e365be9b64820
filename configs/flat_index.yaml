# Index arithmetic with a 64-bit division. The program's four arguments are scalars.
input: flat_index.mlir
inputs:
  0: {value: ROWS}
  1: {value: 1000}
  2: {value: -9}
  3: {value: 100}
sizes: [{ROWS: 16384}]
budget: {trials: 20}
