# One f16 layer of a language model, for one token and for sixteen.
# With no `targets`, it is tuned for every GPU that is found, or else for the CPU.
input: linear.mlir
inputs:
  0: {shape: [D, 3584]}
sizes: [{D: 1, weight: 10}, {D: 16}]
budget: {trials: 50}
