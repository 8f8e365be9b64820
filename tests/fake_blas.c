/* A cuBLASLt, or with -DHIP a hipBLASLt, that multiplies on the host: the fake drivers' memory is
 * the host's. It has three algorithms. FAKE_BLAS makes it fail:
 *   wrong: all drop the last term of each sum    first: only the first one does
 *   none:  its heuristic offers nothing          crash: it aborts
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef HIP
#define API(name) hipblasLt##name
enum { OP_N = 111, OP_T, TRANSA = 0, TRANSB, EPILOGUE, BIAS, COUNT = 0, STRIDE, SUMS_F32 = 2, WORDS };
int API(GetVersion)(void *handle, int *version) { return *version = 100200, 0; }
#else
#define API(name) cublasLt##name
enum { OP_N, OP_T, TRANSA = 3, TRANSB, EPILOGUE = 7, BIAS, COUNT = 5, STRIDE, SUMS_F32 = 68, WORDS = 8 };
size_t API(GetVersion)(void) { return 130000; }
#endif
enum { INVALID = 7, F32 = 0, F16 = 2, ALGORITHMS = 3, WITH_BIAS = 4 };

typedef struct { int type; int64_t rows, columns, leading, count, stride; } Layout;
typedef struct { int transa, transb, epilogue; void *bias; } Operation;
typedef struct { uint64_t algo[WORDS]; size_t workspace; int state; float waves; int rest[4]; } Result;

static int fails(const char *how) { return getenv("FAKE_BLAS") && !strcmp(getenv("FAKE_BLAS"), how); }

int API(Create)(void **handle) { return *handle = malloc(1), 0; }
int API(MatmulPreferenceCreate)(void **made) { return *made = malloc(1), 0; }
int API(MatmulPreferenceDestroy)(void *made) { return free(made), 0; }
int API(MatmulDescDestroy)(void *made) { return free(made), 0; }
int API(MatrixLayoutDestroy)(void *made) { return free(made), 0; }

int API(MatmulPreferenceSetAttribute)(void *made, int which, const void *value, size_t size) {
  return size == (which == 1 ? 8 : 4) ? 0 : INVALID;
}

int API(MatmulDescCreate)(Operation **made, int sums, int scale) {
  **(*made = malloc(sizeof **made), made) = (Operation){OP_N, OP_N, 1, NULL};
  return sums == SUMS_F32 && scale == F32 ? 0 : INVALID;
}

int API(MatmulDescSetAttribute)(Operation *o, int which, const void *value, size_t size) {
  void *field = which == TRANSA ? &o->transa : which == TRANSB ? &o->transb
              : which == EPILOGUE ? &o->epilogue : which == BIAS ? (void *)&o->bias : NULL;
  if (!field || size != (which == BIAS ? 8 : 4)) return INVALID;
  return memcpy(field, value, size), 0;
}

int API(MatrixLayoutCreate)(Layout **made, int type, uint64_t rows, uint64_t columns, int64_t ld) {
  **(*made = malloc(sizeof **made), made) = (Layout){type, rows, columns, ld, 1, 0};
  return (type == F32 || type == F16) && ld >= (int64_t)rows ? 0 : INVALID;
}

int API(MatrixLayoutSetAttribute)(Layout *l, int which, const void *value, size_t size) {
  if (which == COUNT && size == 4) return l->count = *(int32_t *)value, 0;
  if (which == STRIDE && size == 8) return l->stride = *(int64_t *)value, 0;
  return INVALID;
}

int API(MatmulAlgoGetHeuristic)(void *handle, Operation *o, Layout *a, Layout *b, Layout *c,
                                Layout *d, void *preference, int most, Result *out, int *count) {
  if (fails("crash")) abort();
  *count = fails("none") ? 0 : most < ALGORITHMS ? most : ALGORITHMS;
  for (int i = 0; i < *count; i++) memset(&out[i], 0, sizeof *out), out[i].algo[0] = i + 1;
  return 0;
}

static int64_t place(Layout *l, int op, int64_t batch, int64_t i, int64_t j) {
  return batch * l->stride + (op == OP_T ? j + i * l->leading : i + j * l->leading);
}

static float get(const void *data, int type, int64_t at) {
  return type == F16 ? ((_Float16 *)data)[at] : ((float *)data)[at];
}

static uint64_t digest(const uint32_t *data, size_t size, uint64_t hash) {
  for (size_t i = 0; i < size / 4; i++) hash = hash * 1099511628211u + data[i];
  return hash;
}

int API(Matmul)(void *handle, Operation *o, float *alpha, void *A, Layout *a, void *B, Layout *b,
                float *beta, void *C, Layout *c, void *D, Layout *d, uint64_t *algo,
                void *workspace, size_t bytes, void *stream) {
  int64_t m = o->transa == OP_T ? a->columns : a->rows, k = a->rows + a->columns - m;
  int64_t n = o->transb == OP_T ? b->rows : b->columns;
  if (m != d->rows || n != d->columns || b->rows + b->columns - n != k) return INVALID;
  if (a->count != d->count || b->count != d->count || c->type != d->type) return INVALID;
  if (*algo < 1 || *algo > ALGORITHMS || !workspace || !stream) return INVALID;
  /* A timed launch that would only write the same output again is passed over. */
  static uint64_t last;
  size_t size = ((d->count - 1) * d->stride + n * d->leading) * (d->type == F16 ? 2 : 4);
  if (last == digest(D, size, *algo)) return 0;
  k -= fails("wrong") || (fails("first") && *algo == 1);
  for (int64_t s = 0; s < d->count; s++)
    for (int64_t i = 0; i < m; i++)
      for (int64_t j = 0; j < n; j++) {
        float sum = 0;
        for (int64_t p = 0; p < k; p++)
          sum += get(A, a->type, place(a, o->transa, s, i, p)) *
                 get(B, b->type, place(b, o->transb, s, p, j));
        sum *= *alpha;
        if (*beta) sum += *beta * get(C, c->type, place(c, OP_N, s, i, j));
        if (o->epilogue == WITH_BIAS) sum += get(o->bias, d->type, i);
        if (d->type == F16) ((_Float16 *)D)[place(d, OP_N, s, i, j)] = sum;
        else ((float *)D)[place(d, OP_N, s, i, j)] = sum;
      }
  last = digest(D, size, *algo);
  return 0;
}
