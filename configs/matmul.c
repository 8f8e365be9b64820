// c = a @ b for square matrices. Blocks of c stay in registers while a slice of k passes.
#include <string.h>

typedef float vector __attribute__((vector_size(4 * WIDTH), aligned(4)));

void matmul(int n, const float *restrict a, const float *restrict b, float *restrict c) {
  memset(c, 0, sizeof(float) * n * n);
  for (int k0 = 0; k0 < n; k0 += DEPTH)
    for (int j = 0; j < n; j += COLUMNS * WIDTH)
      for (int i = 0; i < n; i += ROWS) {
        vector sums[ROWS][COLUMNS];
        for (int r = 0; r < ROWS; r++)
          for (int v = 0; v < COLUMNS; v++) sums[r][v] = *(vector *)&c[(i + r) * n + j + v * WIDTH];
        for (int k = k0; k < k0 + DEPTH; k++)
          for (int r = 0; r < ROWS; r++)
            for (int v = 0; v < COLUMNS; v++)
              sums[r][v] += a[(i + r) * n + k] * *(const vector *)&b[k * n + j + v * WIDTH];
        for (int r = 0; r < ROWS; r++)
          for (int v = 0; v < COLUMNS; v++) *(vector *)&c[(i + r) * n + j + v * WIDTH] = sums[r][v];
      }
}
