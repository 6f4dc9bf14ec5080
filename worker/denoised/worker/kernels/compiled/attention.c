// Attention straight from the pages, with its norms and rotation, by an online softmax.
//
// Each lane of a vector is one query. So keys and values are read as they lie, and the softmax
// needs no sums across lanes. The query heads that share a key head are stacked, to read it once.

enum { PAGE = 16, KEYS = 64 };           // positions: in a page, and in one round of the softmax
enum { STACK = 3, STRIDE = LANES / 2 };  // vectors of queries, and scalars: a register each pair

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
  for (long i = 0; i < size; i += LANES)
    store(to, i, size, half_to, load(from, i, size, half_from));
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

// Up to KEYS keys (or values) in float32, a page at a time.
typedef struct {
  const float *pages[KEYS / PAGE];
  long step;  // from one position to the next
} Run;

INLINE const void *stored(const Attention *a, Segment s, long head, unsigned long at) {
  long slot = a->pages ? a->pages[s.first_page + at / PAGE] * PAGE + at % PAGE : s.row + at;
  return element(a->cache, (2 * slot * a->keys + head) * a->size, a->half);
}

// They are read where they lie, unless they must be widened, or padded to whole strides.
APART Run locate(const Attention *a, Segment s, long head, long first, long count, float *copy) {
  const long size = a->size, half = a->half, wide = padded(size, LANES);
  const int as_is = !half && size == wide && count % STRIDE == 0;
  Run run = {.step = as_is ? 2 * a->keys * size : wide};
  for (long n = 0; n < count; n += PAGE)
    run.pages[n / PAGE] = as_is ? stored(a, s, head, first + n) : copy + n * wide;
  for (long n = 0; !as_is && n < padded(count, STRIDE); n++) {
    const void *from = stored(a, s, head, first + least(n, count - 1));
    for (long i = 0; i < size; i += LANES, copy += LANES)
      *(Floats *)copy = load(from, i, size, half);
  }
  return run;
}

// held[r] += the sum over i of scalars[r * across + i * along] * vectors[i].
INLINE void combine(const int stack, const float *scalars, long across, long along, long count,
                    Floats (*vectors)[STACK], Floats held[STRIDE][STACK]) {
  for (long i = 0; i < count; i++, scalars += along)
    UNROLLED for (int r = 0; r < STRIDE; r++)
      UNROLLED for (int v = 0; v < stack; v++) held[r][v] += scalars[r * across] * vectors[i][v];
}

#define EACH_SUM UNROLLED for (int r = 0; r < STRIDE; r++) UNROLLED for (int v = 0; v < stack; v++)

INLINE void score(const int stack, Run keys, long count, long size, Floats (*queries)[STACK],
                  Floats (*scores)[STACK]) {
  for (long n = 0; n < count; n += STRIDE) {
    Floats held[STRIDE][STACK];
    const float *key = keys.pages[n / PAGE] + n % PAGE * keys.step;
    EACH_SUM held[r][v] = splat(0);
    combine(stack, key, keys.step, 1, size, queries, held);
    EACH_SUM scores[n + r][v] = held[r][v];
  }
}

INLINE void weigh(const int stack, Run values, long count, long size, Floats (*weights)[STACK],
                  const Floats *decay, Floats (*outputs)[STACK]) {
  for (long i = 0; i < size; i += STRIDE) {
    Floats held[STRIDE][STACK];
    EACH_SUM held[r][v] = outputs[i + r][v] * decay[v];
    for (long n = 0; n < count; n += PAGE) {
      const float *value = values.pages[n / PAGE] + i;
      combine(stack, value, 1, values.step, least(PAGE, count - n), weights + n, held);
    }
    EACH_SUM outputs[i + r][v] = held[r][v];
  }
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
  ALIGNED float copy[KEYS * wide];
  ALIGNED Floats scores[KEYS][STACK], peaks[STACK], decay[STACK];
  for (int v = 0; v < stack; v++) peaks[v] = splat(-1e30f), totals[v] = splat(0);
  for (long first = view->first / KEYS * KEYS; first < view->stop; first += KEYS) {
    const long count = least(KEYS, view->stop - first);
    score(stack, locate(a, s, head, first, count, copy), count, size, queries, scores);
    if (first < view->all_from || first + count > view->all_to)
      for (int n = 0, at = first; n < count; n++, at++)
        UNROLLED for (int v = 0; v < stack; v++) {
          Ints seen = (at >= view->from[v]) & (at < view->to[v]);
          scores[n][v] = where(seen, scores[n][v], splat(-INFINITY));
        }
    Floats peak[STACK], total[STACK];
    UNROLLED for (int v = 0; v < stack; v++) peak[v] = peaks[v];
    for (long n = 0; n < count; n++)
      UNROLLED for (int v = 0; v < stack; v++) peak[v] = larger(peak[v], scores[n][v]);
    UNROLLED for (int v = 0; v < stack; v++) {
      decay[v] = exponential(peaks[v] - peak[v]);
      peaks[v] = peak[v], total[v] = totals[v] * decay[v];
    }
    for (long n = 0; n < count; n++)
      UNROLLED for (int v = 0; v < stack; v++)
        total[v] += scores[n][v] = exponential(scores[n][v] - peak[v]);
    UNROLLED for (int v = 0; v < stack; v++) totals[v] = total[v];
    Run values = locate(a, s, a->keys + head, first, count, copy);
    weigh(stack, values, count, size, scores, decay, outputs);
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
      long query_head = head * group + member;
      turn(a, row, query_head, a->query_norm, turned[lane]);
      places[v * LANES + lane] = element(a->out, (row * a->queries + query_head) * size, half);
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
