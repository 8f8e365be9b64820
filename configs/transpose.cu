// y = x transposed, through a tile of shared memory. PAD keeps its columns out of one bank.
__global__ void transpose(int rows, int columns, const float *x, float *y) {
  __shared__ float tile[TILE][TILE + PAD];
  int top = blockIdx.y * TILE, left = blockIdx.x * TILE, lane = threadIdx.x;
  for (int r = threadIdx.y; r < TILE; r += HEIGHT)
    if (top + r < rows && left + lane < columns)
      tile[r][lane] = x[(size_t)(top + r) * columns + left + lane];
  __syncthreads();
  for (int c = threadIdx.y; c < TILE; c += HEIGHT)
    if (left + c < columns && top + lane < rows)
      y[(size_t)(left + c) * rows + top + lane] = tile[lane][c];
}
