// Kernels that a shared machine slows in different ways. PERCENT is how much work each one does.
#include <math.h>

#define BARRIER __asm__ volatile("" ::: "memory")

void work(const float *restrict x, float *restrict y) {
  volatile long hidden = PERCENT;  // so that the compiler makes the same loops for any amount
  const long percent = hidden;
#if KIND == 0  // saxpy over 0.8 MB, which fits the core's own cache
  for (long left = 10000 * percent; left > 0; left -= 100000) {
    for (long i = 0; i < (left < 100000 ? left : 100000); i++) y[i] += 0.5f * x[i];
    BARRIER;
  }
#elif KIND == 1  // a matrix product
  for (int i = 0; i < 2 * percent; i++)
    for (int k = 0; k < 128; k++)
      for (int j = 0; j < 128; j++) y[i * 128 + j] += x[32768 + i * 128 + k] * x[k * 128 + j];
#elif KIND == 2  // calls of expf
  for (int i = 0; i < 400 * percent; i++) y[i % 1024] = expf(x[i]);
#elif KIND == 3  // one chain of dependent multiply-adds
  float value = x[0];
  for (int i = 0; i < 1000 * percent; i++) value = value * 0.999f + 0.5f;
  y[0] = value;
#elif KIND == 4  // sums over 6 MB, which is read from the cache that all cores share
  for (long row = 0; row < 15 * percent; row++)
    for (int i = 0; i < 1000; i++) y[i] += x[row % 1500 * 1000 + i];
#endif
}
