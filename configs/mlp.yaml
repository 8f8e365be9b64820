# A two-layer perceptron with a softmax, in f32, tuned for this machine's CPU.
input: mlp.mlir
targets: [cpu]
budget: {trials: 40}
