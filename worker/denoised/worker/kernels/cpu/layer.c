// A `Layer` of models/layer.py in one call: in a small model, Python costs as much as a matmul.

typedef struct {
  const Heads *heads;
  const void *attention_norm, *mlp_norm;
  const Matrix *qkv, *output;
  const Matrix *gate_up, *down;  // NULL if the MLP is not fused, as for experts
} Layer;

typedef struct {
  const Layer *layer;
  void *x, *delta, *qkv, *attended;  // [rows, ...]
} Pass;

// Some rows of a pass, and the threads that work on them.
typedef struct {
  long first, rows;
  char *scratch;
  Team team;
} Part;

static long tiled_bytes(const Layer *l, long rows) {
  const long slots = round_up(rows, TILE_ROWS);
  const long bytes = max(inputs_bytes(l->qkv, slots), inputs_bytes(l->output, slots));
  if (!l->down) return bytes;
  // A checkpoint may hold each of the four in another format.
  return max(bytes, max(inputs_bytes(l->gate_up, slots), inputs_bytes(l->down, slots)));
}

INLINE void *at_row(const Layer *l, void *array, long row, long size) {
  return element(array, row * size, l->heads->bf16);
}

static Matmul matmul_of(const Layer *l, const Matrix *m, Part part, Band *bands, void *out) {
  const Inputs inputs = inputs_at(part.scratch, m, round_up(part.rows, TILE_ROWS));
  const long count = add_own_bands(bands, part.rows, part.team.size);
  return (Matmul){m, inputs, NO_GATE, out, l->heads->bf16, bands, count};
}

// x += delta, then delta = norm(x). If `next` is given, also packs the norm as its input.
static void add_and_norm(const Pass *p, const void *weight, Part part, const Matmul *next) {
  const Layer *l = p->layer;
  const long size = l->qkv->inputs, bf16 = l->heads->bf16;
  FOR_MY_SHARE(row, part.rows, part.team) {
    void *x = at_row(l, p->x, part.first + row, size);
    void *delta = at_row(l, p->delta, part.first + row, size);
    add_rows(x, delta, size, bf16, x);
    normalise(x, bf16, weight, bf16, size, l->heads->eps, delta, bf16);
    if (next) pack_row(next->matrix, delta, bf16, next->inputs, row);
  }
  barrier_for(part.team);
}

static void before_attention(const Pass *p, Part part) {
  const Layer *l = p->layer;
  Band bands[ceil_div(part.rows, TILE_ROWS)];
  Matmul qkv = matmul_of(l, l->qkv, part, bands, at_row(l, p->qkv, part.first, l->qkv->outputs));
  add_and_norm(p, l->attention_norm, part, &qkv);
  multiply_share(&qkv, part.team);
}

static void after_attention(const Pass *p, Part part) {
  const Layer *l = p->layer;
  Band bands[ceil_div(part.rows, TILE_ROWS)];
  void *delta = at_row(l, p->delta, part.first, l->output->outputs);
  void *gates = part.scratch + tiled_bytes(l, part.rows);
  Matmul output = matmul_of(l, l->output, part, bands, delta), gate_up, down;
  if (l->down) {
    gate_up = matmul_of(l, l->gate_up, part, bands, gates);
    down = matmul_of(l, l->down, part, bands, delta);
    gate_up.activation = SILU, output.next = &gate_up, gate_up.next = &down;
  }
  void *attended = at_row(l, p->attended, part.first, l->output->inputs);
  pack_and_multiply(attended, part.rows, &output, part.team);
  barrier_for(part.team);
  add_and_norm(p, l->mlp_norm, part, output.next);
  if (!l->down) return;
  multiply_share(&gate_up, part.team);
  barrier_for(part.team);
  pack_and_multiply(gates, part.rows, &down, part.team);
}

// Every thread of a team calls this. With several parts, each has `bytes` of the scratch to itself.
static void in_parts(void (*work)(const Pass *, Part), const Pass *p, long rows, long parts,
                     char *scratch, long bytes) {
  if (parts == 1) return work(p, (Part){0, rows, scratch, all_threads()});
  const Team team = all_threads();
  FOR_MY_SHARE(n, parts, team) {
    const long first = rows * n / parts, stop = rows * (n + 1) / parts;
    work(p, (Part){first, stop - first, scratch + bytes * team.me, ALONE});
  }
}

// `x` and `delta` are [rows, hidden]. Their sum is the input, and is overwritten by the output. If
// the MLP is not fused, `delta` ends as the MLP's input.
int layer(long threads, const Layer *l, const Batch *batch, void *x, void *delta, void *cache) {
  // In a large batch, each thread takes a band at a time through the layer, and waits for no other.
  const long rows = batch->rows, bands = ceil_div(rows, BAND_TILES * TILE_ROWS);
  const long own = bands > threads, parts = own ? round_up(bands, threads) : 1;
  const long tallest = ceil_div(rows, parts), width = l->down ? l->down->inputs : 0;
  const long each = tiled_bytes(l, tallest) + round_up(tallest * width * 4, LINE);
  const long qkv = round_up(rows * l->qkv->outputs * 4, LINE);
  const long shared = qkv + round_up(rows * l->output->inputs * 4, LINE);
  Workspace *space = take_workspace(shared + each * (own ? threads : 1));
  if (!space) return OUT_OF_MEMORY;
  const Pass p = {l, x, delta, space->bytes, space->bytes + qkv};
#pragma omp parallel num_threads(threads)
  {
    in_parts(before_attention, &p, rows, parts, space->bytes + shared, each);
#pragma omp barrier
    attend_share(&(Attention){*l->heads, *batch, p.qkv, cache, p.attended});
#pragma omp barrier
    in_parts(after_attention, &p, rows, parts, space->bytes + shared, each);
  }
  return return_workspace(space);
}
