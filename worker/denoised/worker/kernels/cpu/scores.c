// The sampler's passes over the logits. reference/scores.py says what each returns.

enum { CHUNK = 512 };
#define NEVER -1e30f

// See `Scores` in reference/scores.py.
typedef struct {
  long bf16, rows, size, banned;
  float cap;                     // or 0 for none
  const void *logits;            // [rows, size]
  const float *scales, *floors;  // [rows]; `floors` may be NULL
} Scores;

INLINE Floats soft_cap(Floats x, float cap) {
  const Floats small = exponential((Floats)((Ints)x | INT32_MIN) * (2 / cap));  // of -2|x| / cap
  return (Floats)((Ints)(cap * (1 - small) / (1 + small)) | ((Ints)x & INT32_MIN));
}

// Writes the scores of a row's CHUNK tokens from `first`. Returns the best logit that is allowed.
INLINE float score_chunk(const Scores *s, long row, long first, Floats *values) {
  const int count = min(CHUNK, s->size - first), ban = s->banned < first ? -1 : s->banned - first;
  const void *chunk = element(s->logits, row * s->size + first, s->bf16);
  const float scale = s->scales[row], floor = s->floors ? s->floors[row] : -INFINITY, cap = s->cap;
  Floats best = splat(-INFINITY);
  for (int i = 0, bf16 = s->bf16; i < CHUNK; i += LANES) {
    Floats given = load(chunk, i, count, bf16);
    Ints out = (given < floor) | (LANE + i == ban) | (LANE + i >= count);
    values[i / LANES] = where(out, splat(NEVER), (cap ? soft_cap(given, cap) : given) * scale);
    best = vmax(best, where(out, best, given));
  }
  return largest_of(best);
}

// The four results are [rows, chunks]. `tops` gets the logit that gives each peak.
int summarise(long threads, const Scores *s, float *peaks, float *masses, float *moments,
              float *tops) {
  const long chunks = ceil_div(s->size, CHUNK);
#pragma omp parallel for num_threads(threads) if (s->rows * s->size >= WORTH_THREADS)
  for (long n = 0; n < s->rows * chunks; n++) {
    ALIGNED Floats values[CHUNK / LANES];
    Floats best = splat(-INFINITY), mass = {0}, moment = {0};
    tops[n] = score_chunk(s, n / chunks, n % chunks * CHUNK, values);
    for (int i = 0; i < CHUNK / LANES; i++) best = vmax(best, values[i]);
    const float peak = peaks[n] = largest_of(best);
    for (int i = 0; i < CHUNK / LANES; i++) {
      Floats gaps = values[i] - peak, weights = exponential(gaps);
      mass += weights, moment += gaps * weights;
    }
    masses[n] = sum_of(mass), moments[n] = sum_of(moment);
  }
  return DONE;
}

// `log_totals` is [rows], and `out` is like the logits.
int probabilities(long threads, const Scores *s, const float *log_totals, void *out) {
  const long chunks = ceil_div(s->size, CHUNK);
#pragma omp parallel for num_threads(threads) if (s->rows * s->size >= WORTH_THREADS)
  for (long n = 0; n < s->rows * chunks; n++) {
    const long row = n / chunks, first = n % chunks * CHUNK, count = min(CHUNK, s->size - first);
    const float log_total = log_totals[row];
    ALIGNED Floats values[CHUNK / LANES];
    score_chunk(s, row, first, values);
    void *to = element(out, row * s->size + first, s->bf16);
    for (long i = 0, bf16 = s->bf16; i < count; i += LANES) {
      const Floats gaps = values[i / LANES] - log_total;  // over 0 only by rounding
      store(to, i, count, bf16, exponential(where(gaps > 0, splat(0), gaps)));
    }
  }
  return DONE;
}

// Maps floats to unsigned integers of the same order.
INLINE uint32_t key_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

// The highest value at and above which the weights reach `goal`, or else the lowest that has any.
// It is found 11 bits at a time, from a histogram. Without `weights`, each value weighs 1.
static float cut(const float *values, const float *weights, long count, double goal) {
  uint64_t prefix = 0;
  float found = -INFINITY;
  for (int shift = 22; shift >= 0; shift -= 11) {
    double bins[2048] = {0}, before = 0;
    for (long i = 0; i < count; i++) {
      uint64_t key = key_of(values[i]) >> shift;
      if (key >> 11 == prefix) bins[key & 2047] += weights ? weights[i] : 1;
    }
    int chosen = -1;
    for (int bin = 2047; bin >= 0 && (chosen < 0 || before + bins[chosen] < goal); bin--)
      if (bins[bin] > 0) before += chosen < 0 ? 0 : bins[chosen], chosen = bin;
    if (chosen < 0) return found;
    prefix = prefix << 11 | chosen, goal -= before;
  }
  uint32_t bits = prefix >> 31 ? prefix ^ 1u << 31 : ~prefix;
  memcpy(&found, &bits, 4);
  return found;
}

// A lower bound for the top `count` logits: the smallest of the maxima of that many parts.
static float reached_by(const void *logits, int bf16, long size, long count) {
  const long part = size / count / LANES * LANES;
  float bound = part ? INFINITY : -INFINITY;
  for (long n = 0; part && n < count; n++) {
    Floats best = splat(-INFINITY);
    for (long i = n * part; i < (n + 1) * part; i += LANES)
      best = vmax(best, load(logits, i, size, bf16));
    bound = fminf(bound, largest_of(best));
  }
  return bound;
}

// Copies the logits at or above `bound` to `to`, except the banned one, and returns how many.
static long shortlist(const void *logits, int bf16, long size, long banned, float bound,
                      float *to) {
  long count = 0;
  for (long i = 0; i < size; i += LANES) {
    Floats given = load(logits, i, size, bf16);
    if (largest_of(given) < bound) continue;
    for (long lane = 0; lane < min(LANES, size - i); lane++)
      to[count] = given[lane], count += given[lane] >= bound && i + lane != banned;
  }
  return count;
}

// One row's floor. `values` and `weights` are scratch, of `size` each.
static float floor_of(const void *logits, int bf16, long size, long banned, float scale,
                      float log_total, long top_k, float top_p, float *values, float *weights) {
  const int has_k = top_k < size;
  if (!has_k && top_p >= 1) return -INFINITY;
  // All the tokens under this probability together hold less than 1 - top_p.
  double rare = log((1.0 - top_p) / size) - 0.1 - 1e-6 * fabsf(log_total);
  float bound = has_k ? reached_by(logits, bf16, size, top_k + 1) : (log_total + rare) / scale;
  long count = shortlist(logits, bf16, size, banned, bound, values);
  float lowest = has_k ? cut(values, NULL, count, top_k) : bound;
  if (top_p >= 1) return lowest;
  for (long i = 0; i < count; i += LANES)
    store(weights, i, count, 0, exponential(load(values, i, count, 0) * scale - log_total));
  double total = !has_k;
  for (long i = 0, spaces = top_k; has_k && i < 2 * count; i++) {  // first those above, then ties
    long at = i % count;
    if (i < count ? values[at] > lowest : values[at] == lowest && spaces > 0)
      total += weights[at], spaces--;
  }
  return fmaxf(lowest, cut(values, weights, count, top_p * total));
}

// `logits` is [rows, size], and the other arrays are [rows].
int floors(long threads, long bf16, long rows, long size, const void *logits, const float *scales,
           long banned, const float *log_totals, const float *top_k, const float *top_p,
           float *out) {
  Workspace *space = take_workspace(threads * 2 * size * sizeof(float));
  if (!space) return OUT_OF_MEMORY;
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (rows > 1)
  for (long row = 0; row < rows; row++) {
    float *values = (float *)space->bytes + omp_get_thread_num() * 2 * size;
    out[row] = floor_of(element(logits, row * size, bf16), bf16, size, banned, scales[row],
                        log_totals[row], top_k[row], top_p[row], values, values + size);
  }
  return return_workspace(space);
}
