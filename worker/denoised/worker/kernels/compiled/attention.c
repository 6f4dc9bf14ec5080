// Attention straight from the pages, with its norms and rotation, by an online softmax.
//
// Each lane of a vector is one query. So keys and values are read as they lie, and the softmax
// needs no sums across lanes. The query heads that share a key head are stacked, to read it once.

enum { PAGE = 16, STACK = 3, STRIDE = LANES / 2, KEYS = 64 };  // STACK * STRIDE sums fit in registers

typedef struct {
  long row, rows, first_page;
} Segment;

// See `Heads` and `Batch` in batch.py.
typedef struct {
  long half, queries, keys, size, pairs, window, value_norm, values_from_keys;
  float scale, eps;
  const void *query_norm, *key_norm;
  const float *cosines, *sines;
  const int64_t *ends, *anchors;
  const int64_t *pages;  // NULL if the cache has just this pass's rows, in order
  const void *qkv;
  void *cache, *out;
} Attention;

INLINE const void *projected(const Attention *a, long row, long head) {
  long heads = a->queries + a->keys * (2 - a->values_from_keys);
  return element(a->qkv, (row * heads + head) * a->size, a->half);
}

INLINE void convert(const void *from, int half_from, void *to, int half_to, long size) {
  for (long i = 0; i < size; i += LANES) store(to, i, size, half_to, load(from, i, size, half_from));
}

// A query or a key, normed and rotated.
APART void turn(const Attention *a, long row, long head, const void *weight, float *to) {
  const long pairs = a->pairs;
  const void *from = projected(a, row, head);
  if (weight) normalise(from, a->half, weight, a->half, a->size, a->eps, to, 0);
  else convert(from, a->half, to, 0, a->size);
  for (long i = 0; i < pairs; i += LANES) {
    Floats cos = load(a->cosines + row * pairs, i, pairs, 0), first = load(to, i, pairs, 0);
    Floats sin = load(a->sines + row * pairs, i, pairs, 0), second = load(to + pairs, i, pairs, 0);
    store(to, i, pairs, 0, first * cos - second * sin);
    store(to + pairs, i, pairs, 0, second * cos + first * sin);
  }
}

static void remember(const Attention *a, long row, long slot) {
  const long size = a->size, half = a->half;
  ALIGNED float turned[size];
  for (long head = 0; head < a->keys; head++) {
    void *key = element(a->cache, (2 * slot * a->keys + head) * size, half);
    void *value = element(key, a->keys * size, half);
    const void *given = projected(a, row, a->queries + head + a->keys * !a->values_from_keys);
    turn(a, row, a->queries + head, a->key_norm, turned);
    convert(turned, 0, key, half, size);
    if (a->value_norm) normalise(given, half, NULL, 0, size, a->eps, value, half);
    else memcpy(value, given, size * (half ? 2 : 4));
  }
}

// Copy keys (or values) side by side: in the pages, they would all fall in one set of the cache.
// They are padded with the last one to a whole STRIDE.
APART void gather(const Attention *a, Segment s, long head, long first, long count, float *to) {
  const long size = a->size, half = a->half, step = 2 * a->keys * size;
  const int64_t *pages = a->pages ? a->pages + s.first_page : NULL;
  for (long n = 0; n < padded(count, STRIDE); n++) {
    unsigned long at = first + least(n, count - 1);
    long slot = pages ? pages[at / PAGE] * PAGE + at % PAGE : s.row + at;
    const void *from = element(a->cache, slot * step + head * size, half);
    for (long i = 0; i < size; i += LANES, to += LANES) *(Floats *)to = load(from, i, size, half);
  }
}

// sums[r] = sums[r] * decay + the sum over i of scalars[r * across + i * along] * vectors[i].
INLINE void combine(const int stack, const float *scalars, long across, long along, long count,
                    Floats (*vectors)[STACK], const Floats *decay, Floats (*sums)[STACK]) {
  Floats held[STRIDE][STACK];
  UNROLLED for (int r = 0; r < STRIDE; r++)
    UNROLLED for (int v = 0; v < stack; v++) held[r][v] = decay ? sums[r][v] * decay[v] : splat(0);
  for (long i = 0; i < count; i++, scalars += along)
    UNROLLED for (int r = 0; r < STRIDE; r++)
      UNROLLED for (int v = 0; v < stack; v++) held[r][v] += scalars[r * across] * vectors[i][v];
  UNROLLED for (int r = 0; r < STRIDE; r++)
    UNROLLED for (int v = 0; v < stack; v++) sums[r][v] = held[r][v];
}

typedef struct {
  Ints from[STACK], to[STACK];  // each query sees the positions in this range
  long first, stop;             // some query sees these
  long all_from, all_to;        // every query sees these
} View;

// Leaves the softmax's weighted values in `outputs`, and the sums of its weights in `totals`.
INLINE void sweep(const int stack, const Attention *a, Segment s, long head, const View *view,
                  Floats (*queries)[STACK], Floats (*outputs)[STACK], Floats *totals) {
  const long size = a->size, wide = padded(size, LANES);
  ALIGNED float gathered[KEYS * wide];
  ALIGNED Floats scores[KEYS][STACK], peaks[STACK], decay[STACK];
  for (int v = 0; v < stack; v++) peaks[v] = splat(-1e30f), totals[v] = splat(0);
  for (long first = view->first / KEYS * KEYS; first < view->stop; first += KEYS) {
    const long count = least(KEYS, view->stop - first);
    gather(a, s, head, first, count, gathered);
    for (long n = 0; n < count; n += STRIDE)
      combine(stack, gathered + n * wide, wide, 1, size, queries, NULL, scores + n);
    if (first < view->all_from || first + count > view->all_to)
      for (int n = 0, at = first; n < count; n++, at++)
        UNROLLED for (int v = 0; v < stack; v++)
          scores[n][v] = where((at >= view->from[v]) & (at < view->to[v]), scores[n][v], splat(-INFINITY));
    Floats peak[STACK], total[STACK];
    UNROLLED for (int v = 0; v < stack; v++) peak[v] = peaks[v];
    for (long n = 0; n < count; n++)
      UNROLLED for (int v = 0; v < stack; v++) peak[v] = larger(peak[v], scores[n][v]);
    UNROLLED for (int v = 0; v < stack; v++)
      decay[v] = exponential(peaks[v] - peak[v]), peaks[v] = peak[v], total[v] = totals[v] * decay[v];
    for (long n = 0; n < count; n++)
      UNROLLED for (int v = 0; v < stack; v++)
        total[v] += scores[n][v] = exponential(scores[n][v] - peak[v]);
    UNROLLED for (int v = 0; v < stack; v++) totals[v] = total[v];
    gather(a, s, a->keys + head, first, count, gathered);
    for (long i = 0; i < size; i += STRIDE)
      combine(stack, gathered + i, 1, wide, count, scores, decay, outputs + i);
  }
}

// `count` of a segment's queries, numbered by row and then by head, that read one key head.
APART void attend_stack(const Attention *a, Segment s, long head, long first, long count) {
  const long size = a->size, wide = padded(size, LANES), group = a->queries / a->keys;
  const int stack = pieces(count, LANES), half = a->half;
  ALIGNED Floats queries[wide][STACK], outputs[wide][STACK], totals[STACK], square[LANES];
  ALIGNED float turned[LANES][wide];
  void *places[STACK * LANES];
  View view = {.first = INT32_MAX, .all_to = INT32_MAX};
  memset(outputs, 0, sizeof outputs), memset(turned, 0, sizeof turned);
  long row = s.row + first / group, member = first % group;
  for (int v = 0; v < stack; v++) {
    for (int lane = 0; lane < least(LANES, count - v * LANES); lane++) {
      long from = a->window ? most(0, a->anchors[row] - a->window + 1) : 0, to = a->ends[row];
      view.from[v][lane] = from, view.to[v][lane] = to;
      view.first = least(view.first, from), view.all_from = most(view.all_from, from);
      view.stop = most(view.stop, to), view.all_to = least(view.all_to, to);
      turn(a, row, head * group + member, a->query_norm, turned[lane]);
      places[v * LANES + lane] = element(a->out, (row * a->queries + head * group + member) * size, half);
      if (++member == group) member = 0, row++;
    }
    for (long i = 0; i < wide; i += LANES) {
      UNROLLED for (int n = 0; n < LANES; n++) square[n] = *(Floats *)&turned[n][i] * a->scale;
      transpose(square);
      UNROLLED for (int n = 0; n < LANES; n++) queries[i + n][v] = square[n];
    }
  }
  if (stack == 1) sweep(1, a, s, head, &view, queries, outputs, totals);
  else if (stack == 2) sweep(2, a, s, head, &view, queries, outputs, totals);
  else sweep(3, a, s, head, &view, queries, outputs, totals);
  for (int v = 0; v < stack; v++)
    for (long i = 0; i < wide; i += LANES) {
      Floats inverse = 1 / totals[v];
      UNROLLED for (int n = 0; n < LANES; n++) square[n] = outputs[i + n][v] * inverse;
      transpose(square);
      for (int lane = 0; lane < least(LANES, count - v * LANES); lane++)
        store(places[v * LANES + lane], i, size, half, square[lane]);
    }
}

// `slots` is NULL where the pages are.
int attend(long threads, const Attention *a, long rows, const int64_t *slots,
           const Segment *segments, long count) {
  const long group = a->queries / a->keys;
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (long row = 0; row < rows; row++) remember(a, row, slots ? slots[row] : row);
    for (long n = 0; n < count; n++) {
      const long queries = segments[n].rows * group, vectors = pieces(queries, LANES);
      const long stacks = pieces(vectors, STACK);
#pragma omp for schedule(dynamic) nowait
      for (long task = 0; task < a->keys * stacks; task++) {
        long first = vectors * (task % stacks) / stacks * LANES;
        long stop = least(queries, vectors * (task % stacks + 1) / stacks * LANES);
        attend_stack(a, segments[n], task / stacks, first, stop - first);
      }
    }
  }
  return DONE;
}
