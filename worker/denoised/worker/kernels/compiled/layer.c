// A layer of models/layer.py in one call, since in a small model Python costs as much as a matmul.

typedef struct {
  const Heads *heads;
  const void *attention_norm, *mlp_norm;
  const Matrix *qkv, *output;
  const Matrix *gate_up, *down;  // NULL for a mixture
  long activation;
  float eps;
} Layer;

// Adds `delta` to `x`, and puts the sum's norm in its place.
INLINE void add_and_norm(const Layer *l, const void *weight, long row, void *x, void *delta) {
  const long size = l->qkv->inputs, half = l->heads->half;
  void *sum = element(x, row * size, half), *added = element(delta, row * size, half);
  add_rows(sum, added, size, half, sum);
  normalise(sum, half, weight, half, size, l->eps, added, half);
}

// Every thread of a team calls this. A norm is done while its row is at hand.
static void norm_and_multiply(const Layer *l, const void *weight, void *x, void *delta, long rows,
                              const Product *p) {
#pragma omp for
  for (long row = 0; row < rows; row++) {
    add_and_norm(l, weight, row, x, delta);
    place_row(p->matrix, element(delta, row * p->matrix->inputs, p->half), p->half, p->inputs, &row, 1);
  }
  multiply_share(p);
}

// In place: `x + delta` is the input and then the output. For a mixture, `delta` is left as its input.
int layer(long threads, const Layer *l, const Batch *batch, void *x, void *delta, void *cache) {
  const long rows = batch->rows, slots = padded(rows, TILE_ROWS), half = l->heads->half;
  const long between = l->qkv->outputs + l->output->inputs, width = l->down ? l->down->inputs : 0;
  long tiled = most(inputs_bytes(l->qkv, slots), inputs_bytes(l->output, slots));
  if (l->down) tiled = most(tiled, inputs_bytes(l->down, slots));
  Workspace *space = borrow(tiled + padded(rows, LINE) * 4 * most(between, width));
  if (!space) return OUT_OF_MEMORY;
  void *wide = space->bytes + tiled;
  void *attended = element(wide, padded(rows, LINE) * l->qkv->outputs, half);
  Band bands[slots / TILE_ROWS + 1];
  const long count = split_rows(bands, rows, threads);
#define PRODUCT(matrix, activation, out) \
  &(Product){matrix, inputs_at(space->bytes, matrix, slots), activation, out, half, bands, count}
#pragma omp parallel num_threads(threads)
  {
    norm_and_multiply(l, l->attention_norm, x, delta, rows, PRODUCT(l->qkv, NO_GATE, wide));
#pragma omp barrier
    attend_share(&(Attention){*l->heads, *batch, wide, cache, attended});
#pragma omp barrier
    place_and_multiply(attended, rows, PRODUCT(l->output, NO_GATE, delta));
#pragma omp barrier
    if (l->down) {
      norm_and_multiply(l, l->mlp_norm, x, delta, rows, PRODUCT(l->gate_up, l->activation, wide));
#pragma omp barrier
      place_and_multiply(wide, rows, PRODUCT(l->down, NO_GATE, delta));
    } else {
#pragma omp for nowait
      for (long row = 0; row < rows; row++) add_and_norm(l, l->mlp_norm, row, x, delta);
    }
  }
  return give_back(space);
}
