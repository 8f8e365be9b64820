// total += x . y. Each thread sums ITEMS products, and each wave adds its sum atomically.
#include <hip/hip_runtime.h>

__global__ __launch_bounds__(BLOCK) void dot(int n, const float *x, const float *y, float *total) {
  float sum = 0;
  for (int item = 0; item < ITEMS; item++) {
    long i = ((long)blockIdx.x * ITEMS + item) * BLOCK + threadIdx.x;
    if (i < n) sum += x[i] * y[i];
  }
  for (int distance = warpSize / 2; distance > 0; distance /= 2) sum += __shfl_down(sum, distance);
  if (threadIdx.x % warpSize == 0) atomicAdd(total, sum);
}
