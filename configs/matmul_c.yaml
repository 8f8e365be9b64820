# A blocked matrix product in C, on the CPU.
kernel:
  source: matmul.c
  name: matmul
  arguments:
    - {name: n, dtype: int32}
    - {name: a, dtype: float32, shape: [n, n]}
    - {name: b, dtype: float32, shape: [n, n]}
    - {name: c, dtype: float32, shape: [n, n], access: out}
  reference: references.py:matmul
sizes: [{n: 768}]
space:
  ROWS: [1, 2, 4, 6]
  COLUMNS: {from: 1, to: 3}
  WIDTH: {powers_of_two: [4, 16]}
  DEPTH: [768, 32, 128]
constraints:
  - ROWS * COLUMNS <= 12
  - n % ROWS == 0 and n % (COLUMNS * WIDTH) == 0 and n % DEPTH == 0
metrics:
  GFLOP/s: 2 * n**3 / time_us / 1000
budget: {trials: 40}
