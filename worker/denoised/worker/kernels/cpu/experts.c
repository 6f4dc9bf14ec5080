// A mixture of experts: routing, and all the experts in one call. See reference/experts.py.

// Chooses each row's best `k` experts. `logits` is [rows, count]. `chosen` gets their ids and
// `shares` their softmax weights, both [rows, k].
int route(long threads, long rows, long count, long k, long renormalise, const float *logits,
          int64_t *chosen, float *shares) {
#pragma omp parallel for num_threads(threads) if (rows * count * k >= WORTH_THREADS)
  for (long row = 0; row < rows; row++) {
    const float *given = logits + row * count;
    int64_t *best = chosen + row * k;
    for (long e = 0; e < count; e++) {  // insertion sort, which fills all k even with NaN
      long at = min(e, k);
      for (; at && given[e] > given[best[at - 1]]; at--)
        if (at < k) best[at] = best[at - 1];
      if (at < k) best[at] = e;
    }
    const float peak = given[best[0]];
    Floats all = {0};
    for (long e = 0; e < count; e += LANES) {
      Floats weights = exponential(load(given, e, count, 0) - peak);
      all += where(LANE < (int)(count - e), weights, splat(0));
    }
    // A NaN that was not chosen still spoils the row, as in the reference kernel.
    float *share = shares + row * k, kept = sum_of(all) * 0;
    for (long i = 0; i < k; i++) kept += share[i] = expf(given[best[i]] - peak);
    for (long i = 0; i < k; i++) share[i] /= renormalise ? kept : sum_of(all);
  }
  return DONE;
}

enum { BANDS_EACH = 4 };  // with this many bands for each thread, threads take whole bands

// Each expert's rows are gathered into consecutive slots, so its weights are read once.
typedef struct {
  const Matrix *gate_up, *down;
  long activation;
  Inputs packed;       // the packed rows, in the batch's order
  const long *row_at;  // [slots]: the row in each, or -1 for padding
  void *results;       // [slots, hidden]
  int bf16;            // of `results`. After int8 or BF16_DOT it loses little, and halves traffic
} Mixture;

static long scratch_bytes(const Matrix *gate_up, const Matrix *down, long slots) {
  const long tiled = max(inputs_bytes(gate_up, slots), inputs_bytes(down, slots));
  return tiled + round_up(slots * down->inputs * 4, LINE);
}

// Runs both matmuls on `slots` slots, starting at `base`. The bands' slots count from `base`.
static void run_experts(const Mixture *m, const Band *bands, long count, long base, long slots,
                        char *scratch, long next_expert, Team team) {
  const long width = m->down->inputs, *row_at = m->row_at + base, bf16 = m->down->kind == BF16_DOT;
  void *between = scratch;
  scratch += round_up(slots * width * 4, LINE);
  const Matmul after = {m->gate_up, .activation = m->activation,
                        .bands = &(Band){next_expert}, .count = 1};
  const Matmul down = {m->down, inputs_at(scratch, m->down, slots), NO_GATE,
                       element(m->results, base * m->down->outputs, m->bf16), m->bf16,
                       bands, count, &after};
  const Matmul gate_up = {m->gate_up, inputs_at(scratch, m->gate_up, slots), m->activation,
                          between, bf16, bands, count, &down};
  FOR_MY_SHARE(slot, slots, team)
    if (row_at[slot] >= 0)
      copy_row(m->gate_up->words, m->packed, row_at[slot], gate_up.inputs, slot);
  barrier_for(team);
  multiply_share(&gate_up, team);
  barrier_for(team);
  FOR_MY_SHARE(slot, slots, team)
    if (row_at[slot] >= 0)
      pack_row(m->down, element(between, slot * width, bf16), bf16, down.inputs, slot);
  barrier_for(team);
  multiply_share(&down, team);
}

// Threads take whole bands from a shared counter, so a band's rows stay in one core's cache. Each
// thread claims its next band early, to prefetch those weights.
static void take_bands(const Mixture *m, const Band *bands, long count, long *taken,
                       char *scratch) {
  for (long mine = omp_get_thread_num(), next; mine < count; mine = next) {
    next = __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED) + omp_get_num_threads();
    const Band band = bands[mine];
    run_experts(m, &(Band){band.weight, 0, band.rows}, 1, band.slot, round_up(band.rows, TILE_ROWS),
                scratch, bands[min(next, count - 1)].weight, ALONE);
  }
}

static int longer_first(const void *a, const void *b) {
  return ((const Band *)b)->rows - ((const Band *)a)->rows;
}

// `x` and `out` are [rows, hidden], and `chosen` and `shares` are [rows, k]. Each matrix is a stack
// of `count` weights. A choice of `count` itself is skipped.
int experts(long threads, long bf16, const Matrix *gate_up, const Matrix *down, long count,
            long activation, long rows, long k, const void *x, const int64_t *chosen,
            const float *shares, void *out) {
  const long hidden = gate_up->inputs, tall = round_up(rows, TILE_ROWS);
  long sizes[count + 1], next_slot[count], slots = 0, used = 0, taken = 0;
  memset(sizes, 0, sizeof sizes);
  for (long i = 0; i < rows * k; i++) sizes[chosen[i]]++;
  for (long e = 0; e < count; e++) next_slot[e] = slots, slots += round_up(sizes[e], TILE_ROWS);
  Band bands[count + slots / TILE_ROWS / BAND_TILES];
  for (long e = 0; e < count; e++) used += add_bands(bands + used, e, next_slot[e], sizes[e], 1);
  const int whole_bands = used >= BANDS_EACH * threads;
  // The longest go first, so that the threads end together.
  if (whole_bands) qsort(bands, used, sizeof(Band), longer_first);

  const long each =
      scratch_bytes(gate_up, down, whole_bands ? round_up(bands->rows, TILE_ROWS) : slots);
  const long scratch = each * (whole_bands ? threads : 1), packed = inputs_bytes(gate_up, tall);
  const long results = round_up(slots * hidden * 4, LINE);
  Workspace *space = take_workspace(scratch + packed + results + (rows * k + slots) * sizeof(long));
  if (!space) return OUT_OF_MEMORY;
  long *row_at = (long *)(space->bytes + scratch + packed + results), *slot_of = row_at + slots;
  memset(row_at, -1, slots * sizeof(long));
  for (long i = 0; i < rows * k; i++)
    if (chosen[i] < count) row_at[slot_of[i] = next_slot[chosen[i]]++] = i / k;
  const Mixture m = {gate_up, down, activation, inputs_at(space->bytes + scratch, gate_up, tall),
                     row_at, space->bytes + scratch + packed, down->kind >= INT8};

#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (long row = 0; row < rows; row++)
      pack_row(gate_up, element(x, row * hidden, bf16), bf16, m.packed, row);
    if (whole_bands)
      take_bands(&m, bands, used, &taken, space->bytes + each * omp_get_thread_num());
    else
      run_experts(&m, bands, used, 0, slots, space->bytes, 0, all_threads());
#pragma omp barrier
#pragma omp for nowait
    for (long row = 0; row < rows; row++)
      for (long column = 0; column < hidden; column += LANES) {
        Floats sum = {0};
        for (long i = row * k; i < (row + 1) * k; i++) {
          if (chosen[i] == count) continue;
          const void *result = element(m.results, slot_of[i] * hidden, m.bf16);
          sum += shares[i] * load(result, column, hidden, m.bf16);
        }
        store(element(out, row * hidden, bf16), column, hidden, bf16, sum);
      }
  }
  return return_workspace(space);
}
