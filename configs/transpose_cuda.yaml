# A transpose in CUDA C++, with a winner for each of two shapes.
kernel:
  source: transpose.cu
  name: transpose
  arguments:
    - {name: rows, dtype: int32}
    - {name: columns, dtype: int32}
    - {name: x, dtype: float32, shape: [rows, columns]}
    - {name: y, dtype: float32, shape: [columns, rows], access: out}
  workgroup_size: [TILE, HEIGHT]
  workgroup_count: [ceil(columns / TILE), ceil(rows / TILE)]
  options: ["--maxrregcount=${REGISTERS}"]
  reference: references.py:transpose
sizes: [{rows: 4096, columns: 4096}, {rows: 100, columns: 100000}]
space:
  TILE: [32, 16, 64]
  HEIGHT: [8, 2, 4, 16, 32]
  PAD: [0, 1]
  REGISTERS: [64, 32]
constraints: [HEIGHT <= TILE]
metrics:
  GB/s: 8 * rows * columns / time_us / 1000
budget: {trials: 20}
