// Kernels that a shared machine slows in different ways. PERCENT is how much work each one does.
#include <math.h>

#define BARRIER __asm__ volatile("" ::: "memory")

void work(const float *restrict x, float *restrict y) {
#if KIND == 0 || KIND == 4  // saxpy over 0.8 MB, in the core's own cache, or 8 MB, in the shared one
  long n = KIND ? 1000000 : 100000;
  for (long left = n * PERCENT / (KIND ? 100 : 5); left > 0; left -= n) {
    for (long i = 0; i < (left < n ? left : n); i++) y[i] += 0.5f * x[i];
    BARRIER;
  }
#elif KIND == 1  // a matrix product
  for (int i = 0; i < 2 * PERCENT; i++)
    for (int k = 0; k < 128; k++)
      for (int j = 0; j < 128; j++) y[i * 128 + j] += x[32768 + i * 128 + k] * x[k * 128 + j];
#elif KIND == 2  // calls of expf
  for (int i = 0; i < 400 * PERCENT; i++) y[i] = expf(x[i]);
#elif KIND == 3  // one chain of dependent multiply-adds
  float value = x[0];
  for (int i = 0; i < 1000 * PERCENT; i++) value = value * 0.999f + 0.5f;
  y[0] = value;
#endif
}
