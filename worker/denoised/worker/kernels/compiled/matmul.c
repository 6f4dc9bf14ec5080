// Matmuls, blocked for the caches. A row's result does not depend on the rows beside it.

enum {
  BAND_TILES = 264 / TILE_ROWS,  // rows that stay in the L2 cache while the weights go by
  DEPTH = 9,                     // chunks of a panel that stay in the L1 cache
  GROUP = 4,                     // panels that share each load of a band
};

// Rows in consecutive slots, starting at a whole tile, and the weight that they meet.
typedef struct {
  long weight, slot, rows;
} Band;

typedef struct {
  const Matrix *matrix;
  Inputs inputs;
  int activation;  // if any, the weight's first half gates its second
  void *out;       // a row for each slot
  int half;
  const Band *bands;
  long count;
} Product;

// Adds a multiple of `multiple` bands, and returns how many: at most one for each tile.
static long add_bands(Band *bands, long weight, long slot, long rows, long multiple) {
  long tiles = pieces(rows, TILE_ROWS), count = padded(pieces(tiles, BAND_TILES), multiple);
  for (long i = 0; i < count; i++) {
    long first = tiles * i / count * TILE_ROWS, stop = tiles * (i + 1) / count * TILE_ROWS;
    bands[i] = (Band){weight, slot + first, least(stop, rows) - first};
  }
  return count;
}

// Under a gate, half of a panel's strips come from each half of the weight.
INLINE long strip_of(const Product *p, long weight, long panel, int s) {
  const long strips = p->matrix->strips, each = PANEL / 2;
  if (!p->activation) return weight * strips + panel * PANEL + s;
  return weight * strips + panel * each + s % each + s / each * strips / 2;
}

INLINE Panel panel_at(const Product *p, long weight, long n, long chunk) {
  const Matrix *m = p->matrix;
  Panel panel;
  UNROLLED for (int s = 0; s < PANEL; s++) {
    long word = strip_of(p, weight, n, s) * m->words + chunk * CHUNK_WORDS;
    panel.strips[s] = m->weights + (m->kind == BFLOAT16 ? word / 2 : word);
  }
  return panel;
}

// Scale a tile's sums, add the bias, apply the gate, and write them out.
APART void finish_tile(const Product *p, long weight, long panel, long slot, long rows,
                       const Ints *sums) {
  const Matrix *m = p->matrix;
  const int rounded = m->kind == INT8, activation = p->activation, half = p->half;
  const long size = activation ? m->outputs / 2 : m->outputs;
  const Rounding *roundings = p->inputs.roundings + slot;
  char *out = element(p->out, slot * size, half);
  Floats bias[PANEL], scales[PANEL];
  Ints offsets[PANEL];
  UNROLLED for (int s = 0; s < PANEL; s++) {
    long strip = strip_of(p, weight, panel, s);
    bias[s] = m->bias ? m->bias[strip] : splat(0);
    scales[s] = rounded ? m->scales[strip] : splat(1);
    offsets[s] = rounded ? m->offsets[strip] : (Ints){0};
  }
  for (long row = 0; row < rows; row++, sums += PANEL, out = element(out, size, half)) {
    Floats v[PANEL];
    UNROLLED for (int s = 0; s < PANEL; s++) {
      Floats whole = __builtin_convertvector(sums[s] - offsets[s], Floats);
      if (!rounded) v[s] = (Floats)sums[s] + bias[s];
      else v[s] = whole * scales[s] * roundings[row].scale + (roundings[row].shift + bias[s]);
    }
    if (activation)
      UNROLLED for (int s = 0; s < PANEL / 2; s++)
        store(out, (panel * PANEL / 2 + s) * LANES, size, half,
              gated(v[s], v[PANEL / 2 + s], activation));
    else
      UNROLLED for (int s = 0; s < PANEL; s++)
        store(out, (panel * PANEL + s) * LANES, size, half, v[s]);
  }
}

static void widen(Panel *panel, long words, Ints *wide) {
  for (int s = 0; s < PANEL; s++, wide += words) {
    const Ints *strip = panel->strips[s];
    for (long word = 0; word < words; word += 2, strip++)
      UNROLLED for (int i = 0; i < 2; i++) wide[word + i] = weights_at(strip, i, BFLOAT16);
    panel->strips[s] = wide;
  }
}

// One band times at most GROUP panels. `after` is where this thread will go on.
APART void multiply_group(const Product *p, Band band, long first, long stop, Panel after) {
  static const Ints zeros[TILE_ROWS * PANEL];
  Ints partial[GROUP][BAND_TILES][TILE_ROWS * PANEL], sums[TILE_ROWS * PANEL];
  Ints wide[PANEL * DEPTH * CHUNK_WORDS];
  const Matrix *m = p->matrix;
  const long tiles = pieces(band.rows, TILE_ROWS), chunks = m->words / CHUNK_WORDS;
  const long depth = pieces(chunks, pieces(chunks, DEPTH));
  const long lines = m->kind == BFLOAT16 ? LANES / 2 : LANES, pace = pieces(lines, tiles);
  const int widens = m->kind == BFLOAT16 && tiles > 3;  // once, and not again in every tile
  for (long chunk = 0; chunk < chunks; chunk += depth) {
    const long count = least(depth, chunks - chunk), last = chunk + count == chunks;
    for (long n = first; n < stop; n++) {
      Panel panel = panel_at(p, band.weight, n, chunk);
      Ahead ahead = {after, 0, 0};
      if (n + 1 < stop) ahead.panel = panel_at(p, band.weight, n + 1, chunk);
      else if (!last) ahead.panel = panel_at(p, band.weight, first, chunk + count);
      if (widens) widen(&panel, count * CHUNK_WORDS, wide);
      for (long tile = 0, row = 0; tile < tiles; tile++, row += TILE_ROWS) {
        const long slot = band.slot + row, rows = least(TILE_ROWS, band.rows - row);
        const int32_t *x = p->inputs.tiles + slot * m->words + chunk * TILE_ROWS * CHUNK_WORDS;
        Ints *kept = partial[n - first][tile];
        ahead.done += ahead.pace * count;
        ahead.pace = most(0, least(pace, lines - tile * pace));
        multiply_tile(widens ? FLOAT32 : m->kind, rows, x, &panel, count, chunk ? kept : zeros,
                      last ? sums : kept, &ahead);
        if (last) finish_tile(p, band.weight, n, slot, rows, sums);
      }
    }
  }
}

// A run of a band's tiles, numbered by panel and then by row. It may start and end inside a panel.
static void multiply_run(const Product *p, Band band, long from, long to, long next_weight) {
  const long panels = p->matrix->strips / PANEL, tiles = pieces(band.rows, TILE_ROWS);
  while (from < to) {
    const long first = from / tiles, skipped = from % tiles * TILE_ROWS;
    const long whole = (to - from) / tiles;
    long stop = first + 1;
    Band part = band;
    if (skipped || !whole) {
      long count = least(to, stop * tiles) - from;
      part.slot += skipped, part.rows = least(count * TILE_ROWS, band.rows - skipped);
    } else {
      stop = first + pieces(whole, pieces(whole, GROUP));
    }
    Panel after = panel_at(p, stop < panels ? band.weight : next_weight, stop % panels, 0);
    multiply_group(p, part, first, stop, after);
    from = stop * tiles;
  }
}

// Reading a panel from memory takes about as long as multiplying a few more rows by it.
INLINE long cost_of(Band band) { return band.rows + 8; }

// Every thread of a team calls this. Each takes one stretch, so it knows what to fetch ahead.
static void multiply_share(const Product *p) {
  const long panels = p->matrix->strips / PANEL;
  const long me = omp_get_thread_num(), team = omp_get_num_threads();
  long total = 0;
  for (long i = 0; i < p->count; i++) total += panels * cost_of(p->bands[i]);
  long from = total * me / team, to = total * (me + 1) / team;
  for (long i = 0; i < p->count && to > 0; i++) {
    const Band band = p->bands[i], next = p->bands[least(i + 1, p->count - 1)];
    const long cost = cost_of(band), tiles = pieces(band.rows, TILE_ROWS);
    long stop = least(to, panels * cost) * tiles / cost;
    multiply_run(p, band, most(from, 0) * tiles / cost, stop, next.weight);
    from -= panels * cost, to -= panels * cost;
  }
}

// Given enough rows, each thread has its own, which then stay in its cache from layer to layer.
static long split_rows(Band *bands, long rows, long threads) {
  return add_bands(bands, 0, 0, rows, rows >= 96 * threads ? threads : 1);
}

// Every thread of a team calls this.
static void place_and_multiply(const void *x, long rows, const Product *p) {
#pragma omp for
  for (long row = 0; row < rows; row++)
    place_row(p->matrix, element(x, row * p->matrix->inputs, p->half), p->half, p->inputs, &row, 1);
  multiply_share(p);
}

int linear(long threads, long half, const Matrix *m, long rows, const void *x, long activation,
           void *out) {
  const long slots = padded(rows, TILE_ROWS), bytes = inputs_bytes(m, slots);
  Workspace *space = borrow(bytes + slots / TILE_ROWS * sizeof(Band));
  if (!space) return OUT_OF_MEMORY;
  Band *bands = (Band *)(space->bytes + bytes);
  const long count = split_rows(bands, rows, threads);
  Product product = {m, inputs_at(space->bytes, m, slots), activation, out, half, bands, count};
#pragma omp parallel num_threads(threads)
  place_and_multiply(x, rows, &product);
  return give_back(space);
}
