# LLVM IR for NVIDIA, with its parameters filled in. With no GPU, it is checked in the emulator.
kernel:
  source: saxpy.ll
  arguments:
    - {name: n, dtype: int32, value: 1048576}
    - {name: a, dtype: float32, value: 2.5}
    - {name: x, dtype: float32, shape: [n]}
    - {name: y, dtype: float32, shape: [n], access: inout}
  workgroup_size: [BLOCK]
  workgroup_count: [ceil(n / (BLOCK * WIDTH))]
  reference: references.py:saxpy
space:
  BLOCK: {powers_of_two: [64, 1024]}
  WIDTH: [1, 2, 4]
constraints: [n % WIDTH == 0]
metrics:
  GB/s: 12 * n / time_us / 1000
