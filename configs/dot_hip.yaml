# A dot product in HIP. It adds to `total`, which is set back before each launch.
kernel:
  source: dot.hip
  name: dot
  arguments:
    - {name: n, dtype: int32, value: 16777216}
    - {name: x, dtype: float32, shape: [n]}
    - {name: y, dtype: float32, shape: [n]}
    - {name: total, dtype: float32, shape: [1], access: inout, fill: 0}
  workgroup_size: [BLOCK]
  workgroup_count: [ceil(n / (BLOCK * ITEMS))]
  options: ["${ATOMICS}"]
  reference: references.py:dot
space:
  BLOCK: [256, 64, 128, 512, 1024]
  ITEMS: [16, 4, 8, 32, 64]
  ATOMICS: ["", -munsafe-fp-atomics]
metrics:
  GB/s: 8 * n / time_us / 1000
budget: {trials: 12}
