// The matmul, blocked for the caches. A row's result does not depend on the other rows.
//
//   word    32 bits of a row: one float32, two bfloat16 or four int8 values
//   chunk   a cache line of words
//   slot    a row's place in the packed input
//   tile    TILE_ROWS rows of the input
//   band    up to BAND_TILES tiles, which stay in the L2 cache
//   strip   the weights of LANES outputs, with one output in each lane
//   panel   PANEL strips. The sums of one tile and one panel fill the registers

// ---- Packing the input ----

// How a weight is stored and multiplied. BFLOAT16 weights are widened and multiplied with float32
// inputs. BF16_DOT are bfloat16 on both sides, and use the CPU's bfloat16 dot product. For a
// 4-bit weight it is the input's type alone: FLOAT32, or GROUPED_INT8 with a scale for 32 values.
enum { FLOAT32, BFLOAT16, INT8, BF16_DOT, GROUPED_INT8 };
enum { TILE_ROWS = 6, PANEL = LANES / 4 };
enum { CHUNK_WORDS = LINE / 4 };

typedef struct Int4 Int4;

// A packed weight, or a stack of them of one shape. `PackedWeight` in layers.py fills it in.
typedef struct {
  long kind, inputs, outputs;
  long words;           // in a row of the input, padded to whole chunks
  long strips;          // in each weight, padded to whole panels
  const Ints *weights;  // [weights, strips, words]; in bfloat16, two inputs share a word
  const Floats *bias;   // [weights, strips], or NULL
  // For int8 only: see `Int8Weight` in reference/int8.py.
  long block, levels, run_limit;
  const float *mean, *balance;
  const Floats *scales;  // [weights, strips]
  const Ints *offsets;   // what shifting the input to unsigned bytes adds to each sum
  const Int4 *int4;      // for 4-bit weights only: see int4.c
} Matrix;

// For a row of int8 input: its scale, and its product with the weight's mean row.
typedef struct {
  float scale, shift;
} RowScale;

// The packed input.
typedef struct {
  int32_t *tiles;        // [tiles, chunks, TILE_ROWS, CHUNK_WORDS]
  RowScale *row_scales;  // [slots], for int8
  float *group_scales;   // [tiles, 2 * chunks, TILE_ROWS] for GROUPED_INT8, else NULL
} Inputs;

static long inputs_bytes(const Matrix *m, long slots) {
  const long scales = m->kind == GROUPED_INT8 ? m->words / 8 * sizeof(float) : 0;
  return round_up(slots * (m->words * 4 + sizeof(RowScale) + scales), LINE);
}

static Inputs inputs_at(char *bytes, const Matrix *m, long slots) {
  RowScale *row_scales = (RowScale *)(bytes + slots * m->words * 4);
  float *group_scales = m->kind == GROUPED_INT8 ? (float *)(row_scales + slots) : NULL;
  return (Inputs){(int32_t *)bytes, row_scales, group_scales};
}

INLINE float *group_scale(Inputs inputs, long words, long slot, long group) {
  const long row = slot % TILE_ROWS;
  return inputs.group_scales + (slot - row) * (words / 8) + group * TILE_ROWS + row;
}

INLINE int32_t *row_of(Inputs inputs, long words, long slot) {
  return inputs.tiles + (slot - slot % TILE_ROWS) * words + slot % TILE_ROWS * CHUNK_WORDS;
}

// The chunks of a tile's rows are interleaved.
INLINE Ints *word_of(int32_t *row, unsigned long word) {
  return (Ints *)(row + word / CHUNK_WORDS * CHUNK_WORDS * TILE_ROWS + word % CHUNK_WORDS);
}

// Packs four vectors of small integers into one of bytes, adding `levels` to make each unsigned.
INLINE Ints to_bytes(const Ints v[4], int levels) {
  Register low = SIMD(packs_epi32)((Register)v[0], (Register)v[1]);
  Register high = SIMD(packs_epi32)((Register)v[2], (Register)v[3]);
  Ints words = (Ints)SIMD(add_epi8)(SIMD(packs_epi16)(low, high), SIMD(set1_epi8)(levels));
  // Packing interleaves the vectors, four lanes at a time.
  return __builtin_shuffle(words, LANE % (LANES / 4) * 4 + LANE / (LANES / 4));
}

// The Hadamard transform of each vector's lanes.
INLINE Floats mix_lanes(Floats v) {
  UNROLLED for (int step = 1; step < LANES; step *= 2)
    v = v * where((LANE & step) == 0, splat(1), splat(-1)) + __builtin_shuffle(v, LANE ^ step);
  return v;
}

// The Hadamard transform across `count` vectors, lane by lane.
INLINE void mix_vectors(const int count, Floats *v) {
  UNROLLED for (int step = 1; step < count; step *= 2)
    UNROLLED for (int i = 0; i < count; i++) {
      if (i & step) continue;
      Floats a = v[i], b = v[i + step];
      v[i] = a + b, v[i + step] = a - b;
    }
}

// Balances and rotates a row, `block` vectors at a time. Returns its largest magnitude and shift.
INLINE RowScale rotate_row(const int block, const Matrix *m, const void *x, int bf16,
                           Floats *rotated) {
  const long count = 4 * m->words / LANES;
  const Floats *mean = (const Floats *)m->mean, *balance = (const Floats *)m->balance;
  Floats shifts[2] = {0}, peaks[2] = {splat(1e-30f)};
  for (long first = 0; first < count; first += block) {
    Floats v[block];
    UNROLLED for (int i = 0; i < block; i++) {
      Floats given = load_whole(element(x, (first + i) * LANES, bf16), bf16);
      shifts[i % 2] += given * mean[first + i];
      v[i] = mix_lanes(given * balance[first + i]);
    }
    mix_vectors(block, v);
    UNROLLED for (int i = 0; i < block; i++)
      peaks[i % 2] = larger_magnitude(peaks[i % 2], rotated[first + i] = v[i]);
  }
  return (RowScale){largest_of(vmax(peaks[0], peaks[1])), sum_of(shifts[0] + shifts[1])};
}

// The largest sum of the positive values of a run, or of the negative ones. See `multiply_runs`.
static float largest_run(const Floats *row, long count) {
  Floats largest = {0};
  for (long i = 0; i < count; i++) {
    Floats sum = row[i], size = larger_magnitude(splat(0), sum);
    sum += __builtin_shuffle(sum, LANE ^ 1), size += __builtin_shuffle(size, LANE ^ 1);
    sum += __builtin_shuffle(sum, LANE ^ 4), size += __builtin_shuffle(size, LANE ^ 4);
    largest = vmax(largest, size + larger_magnitude(splat(0), sum));
  }
  return largest_of(largest) / 2;
}

// Quantizes a row to int8, with runs of at most `run_limit` if that is not 0. A NaN anywhere in the
// row reaches every output through the shift.
NOINLINE RowScale quantize_row(const Matrix *m, const void *x, int bf16, long run_limit,
                               int32_t *tile_row) {
  const long count = 4 * m->words / LANES;
  ALIGNED Floats rotated[count];
  if (m->inputs < count * LANES) {  // the rotation reads whole blocks
    for (long i = 0; i < count; i++) rotated[i] = load(x, i * LANES, m->inputs, bf16);
    x = rotated, bf16 = 0;
  }
  RowScale found = m->block == 64    ? rotate_row(64 / LANES, m, x, bf16, rotated)
                   : m->block == 128 ? rotate_row(128 / LANES, m, x, bf16, rotated)
                                     : rotate_row(256 / LANES, m, x, bf16, rotated);
  if (run_limit)
    found.scale = m->levels * fmaxf(found.scale / 127, largest_run(rotated, count) / run_limit);
  const float inverse = m->levels / found.scale;
  for (unsigned long i = 0, word = 0; i < count; i += 4, word += LANES) {
    Ints v[4];
    UNROLLED for (int n = 0; n < 4; n++) v[n] = nearest(rotated[i + n] * inverse);
    *word_of(tile_row, word) = to_bytes(v, m->levels);
  }
  return (RowScale){found.scale / m->levels, found.shift};
}

static void pack_int4_row(const Matrix *m, const void *x, int bf16, Inputs to, long slot);

// Writes one row to a slot, in the type that `m` multiplies.
static void pack_row(const Matrix *m, const void *x, int bf16, Inputs to, long slot) {
  const long words = m->words, inputs = m->inputs;
  int32_t *row = row_of(to, words, slot);
  if (m->int4) pack_int4_row(m, x, bf16, to, slot);
  else if (m->kind == INT8) to.row_scales[slot] = quantize_row(m, x, bf16, 0, row);
  else if (m->kind == BF16_DOT)
    for (long i = 0; i < 2 * words; i += 2 * LANES) {
      Ints *pairs = word_of(row, i / 2);
      if (bf16 && i + 2 * LANES <= inputs) memcpy(pairs, element(x, i, bf16), sizeof(Ints));
      else
        for (long n = 0; n < 2 * LANES; n += LANES)
          store_whole(element(pairs, n, 1), 1, load(x, i + n, inputs, bf16));
    }
  else
    for (long word = 0; word < words; word += LANES)
      *word_of(row, word) = (Ints)load(x, word, inputs, bf16);
}

static void copy_row(long words, Inputs from, long source, Inputs to, long slot) {
  int32_t *given = row_of(from, words, source), *row = row_of(to, words, slot);
  to.row_scales[slot] = from.row_scales[source];
  for (long group = 0; to.group_scales && group < words / 8; group++)
    *group_scale(to, words, slot, group) = *group_scale(from, words, source, group);
  for (long word = 0; word < words; word += LANES) *word_of(row, word) = *word_of(given, word);
}

// ---- The micro-kernel: one tile times one panel, with all the sums in registers ----

enum { DEPTH = 9 };                    // chunks of a panel that stay in the L1 cache
enum { WIDENING = GROUPED_INT8 + 1 };  // as BFLOAT16, and keeps the float32 weights for later tiles

typedef struct {
  const Ints *strips[PANEL];
} Panel;

// The weights that are needed next. They are prefetched a few lines at a time, during the loop.
typedef struct {
  Panel panel;
  long done, pace;  // cache lines of each strip: fetched so far, and to fetch with each chunk
} Prefetch;

// Without VNNI, each 32-bit lane of `sums` holds two sums of 16 bits.
// In assembly, since with intrinsics compilers spill the sums or copy them between registers.
INLINE Ints add_byte_products(Ints sums, Ints inputs, Ints weights) {
#if VNNI && LANES == 16
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
#elif VNNI
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(inputs), "x"(weights));
#else
  Ints pairs;
  __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
          : "+v"(sums), "=&v"(pairs)
          : "v"(inputs), "v"(weights));
#endif
  return sums;
}

INLINE Ints first_byte_products(Ints inputs, Ints weights) {
  if (VNNI) return add_byte_products((Ints){0}, inputs, weights);
  Ints sums;  // volatile, or the compiler moves it and runs out of registers
  __asm__ volatile("vpmaddubsw %2, %1, %0" : "=v"(sums) : "v"(inputs), "v"(weights));
  return sums;
}

INLINE Ints to_32_bits(Ints sums) {
  return VNNI ? sums : (Ints)SIMD(madd_epi16)((Register)sums, SIMD(set1_epi16)(1));
}

// Prefetches a chunk's share of the next weights, from `line`. Returns the next line.
INLINE long prefetch_from(const Prefetch *ahead, long line) {
  for (long stop = line + ahead->pace; line < stop; line++)
    UNROLLED for (int s = 0; s < PANEL; s++)
      __builtin_prefetch((char *)ahead->panel.strips[s] + line * LINE, 0, 2);
  return line;
}

// int8 without VNNI. Widening a sum to 32 bits costs as much as a product, so two words' products
// are first added in 16 bits. The four weights that share such a sum are a run, and were scaled so
// that no input can overflow it. The weights stay in registers, and the sums in the L1 cache.
INLINE void multiply_runs(const int rows, const int32_t *x, Panel panel, long chunks,
                          const Ints *earlier, Ints *sums, const Prefetch *ahead) {
  enum { WORDS = 4 };  // for each load and store of a sum
  for (long at = 0, line = ahead->done; chunks; chunks--, x += (TILE_ROWS - 1) * CHUNK_WORDS) {
    line = prefetch_from(ahead, line);
    _Pragma("GCC unroll 1") for (const int32_t *end = x + CHUNK_WORDS; x < end; x += WORDS) {
      Ints weights[WORDS][PANEL];
      UNROLLED for (int word = 0; word < WORDS; word++)
        UNROLLED for (int s = 0; s < PANEL; s++) weights[word][s] = panel.strips[s][at + word];
      UNROLLED for (int row = 0; row < rows; row++) {
        Ints runs[2][PANEL];
        UNROLLED for (int word = 0; word < WORDS; word++) {
          const Ints input = (Ints)SIMD(set1_epi32)(x[row * CHUNK_WORDS + word]);
          Ints *run = runs[word / 2];
          UNROLLED for (int s = 0; s < PANEL; s++)
            run[s] = word % 2 ? add_byte_products(run[s], input, weights[word][s])
                              : first_byte_products(input, weights[word][s]);
        }
        UNROLLED for (int s = 0, n = row * PANEL; s < PANEL; s++, n++)
          sums[n] = earlier[n] + (to_32_bits(runs[0][s]) + to_32_bits(runs[1][s]));
      }
      at += WORDS, earlier = sums;
    }
  }
}

INLINE int is_widened(int kind) { return kind == BFLOAT16 || kind == WIDENING; }

INLINE Ints weights_at(const Ints *strip, long word, int kind) {
  if (!is_widened(kind)) return strip[word];
  return word % 2 ? strip[word / 2] & -0x10000 : (Ints)((Words)strip[word / 2] << 16);
}

INLINE Ints add_products(Ints sums, Ints inputs, Ints weights, int kind) {
  if (kind == INT8) return add_byte_products(sums, inputs, weights);
  if (kind != BF16_DOT) return (Ints)SIMD(fmadd_ps)((Floats)inputs, (Floats)weights, (Floats)sums);
#if BF16
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
#endif
  return sums;
}

INLINE void multiply_fixed(const int kind, const int rows, const int32_t *x, Panel panel,
                           long chunks, const Ints *earlier, Ints *sums, const Prefetch *ahead,
                           Ints *wide) {
  if (kind == INT8 && !VNNI) return multiply_runs(rows, x, panel, chunks, earlier, sums, ahead);
  Ints acc[TILE_ROWS][PANEL];
  UNROLLED for (int row = 0; row < rows; row++)
    UNROLLED for (int s = 0; s < PANEL; s++) acc[row][s] = earlier[row * PANEL + s];
  for (long at = 0, line = ahead->done; chunks; chunks--, x += (TILE_ROWS - 1) * CHUNK_WORDS) {
    line = prefetch_from(ahead, line);
    _Pragma("GCC unroll 1") for (const int32_t *end = x + CHUNK_WORDS; x < end; x += 2) {
      UNROLLED for (int word = 0; word < 2; word++) {
        Ints weights[PANEL];
        UNROLLED for (int s = 0; s < PANEL; s++) {
          weights[s] = weights_at(panel.strips[s] + at, word, kind);
          if (kind == WIDENING) wide[s * DEPTH * CHUNK_WORDS + 2 * at + word] = weights[s];
        }
        UNROLLED for (int row = 0; row < rows; row++) {
          Ints input = (Ints)SIMD(set1_epi32)(x[row * CHUNK_WORDS + word]);
          UNROLLED for (int s = 0; s < PANEL; s++)
            acc[row][s] = add_products(acc[row][s], input, weights[s], kind);
        }
      }
      at += is_widened(kind) ? 1 : 2;
    }
  }
  UNROLLED for (int row = 0; row < rows; row++)
    UNROLLED for (int s = 0; s < PANEL; s++) sums[row * PANEL + s] = acc[row][s];
}

// Each kind and number of rows gets a loop of its own.
#define LOOP(KIND, ROWS)                                                       \
  case KIND * TILE_ROWS + ROWS:                                                \
    multiply_fixed(KIND, ROWS, x, *panel, chunks, earlier, sums, ahead, wide); \
    break;
#define LOOPS(ROWS) LOOP(FLOAT32, ROWS) LOOP(BFLOAT16, ROWS) LOOP(INT8, ROWS)

// sums = earlier + x * panel, as [rows, PANEL] vectors.
NOINLINE void multiply_tile(int kind, int rows, const int32_t *x, const Panel *panel, long chunks,
                            const Ints *earlier, Ints *sums, const Prefetch *ahead, Ints *wide) {
  switch (kind * TILE_ROWS + rows) {
    LOOPS(1) LOOPS(2) LOOPS(3) LOOPS(4) LOOPS(5) LOOPS(6) LOOP(WIDENING, TILE_ROWS)
#if BF16
    LOOP(BF16_DOT, 1) LOOP(BF16_DOT, 2) LOOP(BF16_DOT, 3)
    LOOP(BF16_DOT, 4) LOOP(BF16_DOT, 5) LOOP(BF16_DOT, 6)
#endif
  }
}

// ---- Blocking, the epilogue, and sharing the work among threads ----

enum {
  BAND_TILES = 264 / TILE_ROWS,  // rows that stay in the L2 cache while the weights go by
  GROUP = 4,                     // panels that share each load of a band
};

// Rows in consecutive slots, starting at a whole tile, and the index of their weight in the stack.
typedef struct {
  long weight, slot, rows;
} Band;

// One matmul, over `count` bands.
typedef struct Matmul {
  const Matrix *matrix;
  Inputs inputs;
  int activation;  // if any, the weight's first half gates its second
  void *out;       // a row for each slot
  int bf16;
  const Band *bands;
  long count;
  const struct Matmul *next;  // if any, its first weights are prefetched as this one ends
} Matmul;

// Splits rows into a multiple of `multiple` bands, and returns how many: at most one for each tile.
static long add_bands(Band *bands, long weight, long slot, long rows, long multiple) {
  long tiles = ceil_div(rows, TILE_ROWS), count = round_up(ceil_div(tiles, BAND_TILES), multiple);
  for (long i = 0; i < count; i++) {
    long first = tiles * i / count * TILE_ROWS, stop = tiles * (i + 1) / count * TILE_ROWS;
    bands[i] = (Band){weight, slot + first, min(stop, rows) - first};
  }
  return count;
}

// Under a gate, half of a panel's strips come from each half of the weight.
INLINE long strip_of(const Matmul *p, long weight, long panel, int s) {
  const long strips = p->matrix->strips, each = PANEL / 2;
  if (!p->activation) return weight * strips + panel * PANEL + s;
  return weight * strips + panel * each + s % each + s / each * strips / 2;
}

// The words of a weight that meet `words` of the input.
INLINE long stored_words(const Matrix *m, unsigned long words) {
  if (m->int4) return m->kind == FLOAT32 ? words / 8 : words / 2;
  return m->kind == BFLOAT16 ? words / 2 : words;
}

INLINE Panel panel_at(const Matmul *p, long weight, long n, long chunk) {
  const Matrix *m = p->matrix;
  Panel panel;
  UNROLLED for (int s = 0; s < PANEL; s++) {
    long word = strip_of(p, weight, n, s) * m->words + chunk * CHUNK_WORDS;
    panel.strips[s] = m->weights + stored_words(m, word);
  }
  return panel;
}

// What turns the sums of one panel into outputs.
typedef struct {
  Floats bias[PANEL], scales[PANEL];
  Ints offsets[PANEL];
  long column, size;  // where its outputs start in a row, and the row's length
} Epilogue;

INLINE void prepare_epilogue(const Matmul *p, long weight, long panel, Epilogue *f) {
  const Matrix *m = p->matrix;
  UNROLLED for (int s = 0; s < PANEL; s++) {
    long strip = strip_of(p, weight, panel, s);
    f->bias[s] = m->bias ? m->bias[strip] : splat(0);
    if (m->kind != INT8) continue;
    f->scales[s] = m->scales[strip], f->offsets[s] = m->offsets[strip];
    __builtin_prefetch(m->scales + strip + PANEL), __builtin_prefetch(m->offsets + strip + PANEL);
  }
  f->column = panel * PANEL * LANES >> !!p->activation, f->size = m->outputs >> !!p->activation;
}

// Scales a tile's sums, adds the bias, applies the gate, and writes them out.
INLINE void epilogue_fixed(const int int8, const int activation, const int bf16, const long left,
                           const Matmul *p, const Epilogue *f, long slot, long rows,
                           const Ints *sums) {
  const RowScale *row_scales = p->inputs.row_scales + slot;
  const long size = f->size;
  char *out = element(p->out, slot * size + f->column, bf16);
  for (long row = 0; row < rows; row++, sums += PANEL, out = element(out, size, bf16)) {
    Floats v[PANEL];
    UNROLLED for (int s = 0; s < PANEL; s++)
      v[s] = int8 ? to_floats(sums[s] - f->offsets[s]) * f->scales[s] * row_scales[row].scale +
                           (row_scales[row].shift + f->bias[s])
                     : (Floats)sums[s] + f->bias[s];
    UNROLLED for (int s = 0; s < PANEL; s++) {
      if (activation && s >= PANEL / 2) continue;
      if (activation)
        v[s] = gated_for(int8, bf16, as_stored(v[s], bf16), as_stored(v[PANEL / 2 + s], bf16),
                         activation);
      store(out, s * LANES, left, bf16, v[s]);
      const long next_panel = (s + (PANEL >> !!activation)) * LANES;
      __builtin_prefetch(element(out, next_panel, bf16), 1, 2);
    }
  }
}

// The usual cases get loops of their own.
#define EPILOGUE(IS_INT8, ACTIVATION, IS_BF16)                                       \
  if (whole && int8 == IS_INT8 && p->activation == ACTIVATION && p->bf16 == IS_BF16) \
    return epilogue_fixed(IS_INT8, ACTIVATION, IS_BF16, PANEL * LANES, p, f, slot, rows, sums);
#define EPILOGUES(IS_INT8, IS_BF16) \
  EPILOGUE(IS_INT8, NO_GATE, IS_BF16) EPILOGUE(IS_INT8, SILU, IS_BF16)

NOINLINE void run_epilogue(const Matmul *p, const Epilogue *f, long slot, long rows,
                           const Ints *sums) {
  const long left = f->size - f->column;
  const int int8 = p->matrix->kind == INT8, whole = left >= PANEL * LANES >> !!p->activation;
  EPILOGUES(1, 0) EPILOGUES(1, 1) EPILOGUES(0, 0) EPILOGUES(0, 1)
  epilogue_fixed(int8, p->activation, p->bf16, left, p, f, slot, rows, sums);
}

// One band times at most GROUP panels. `after` is this thread's next panel, to prefetch.
NOINLINE void multiply_group(const Matmul *p, Band band, long first, long stop, Panel after) {
  static const Ints zeros[TILE_ROWS * PANEL];
  Ints partial[GROUP][BAND_TILES][TILE_ROWS * PANEL], sums[TILE_ROWS * PANEL];
  Ints wide[PANEL * DEPTH * CHUNK_WORDS];
  const Matrix *m = p->matrix;
  const long tiles = ceil_div(band.rows, TILE_ROWS), chunks = m->words / CHUNK_WORDS;
  // In int8 with many tiles, reading a deeper panel from L2 is faster than saving partial sums.
  const long depth = ceil_div(chunks, ceil_div(chunks, m->kind == INT8 && tiles > 6 ? 16 : DEPTH));
  const long lines = m->kind == BFLOAT16 ? LANES / 2 : LANES, pace = ceil_div(lines, tiles);
  const int widens = m->kind == BFLOAT16 && tiles > 3;  // once, and not again in every tile
  for (long chunk = 0; chunk < chunks; chunk += depth) {
    const long count = min(depth, chunks - chunk), last = chunk + count == chunks;
    for (long n = first; n < stop; n++) {
      Panel panel = panel_at(p, band.weight, n, chunk);
      Prefetch ahead = {after, 0, 0};
      if (n + 1 < stop) ahead.panel = panel_at(p, band.weight, n + 1, chunk);
      else if (!last) ahead.panel = panel_at(p, band.weight, first, chunk + count);
      Epilogue epilogue;
      if (last) prepare_epilogue(p, band.weight, n, &epilogue);
      for (long tile = 0, row = 0; tile < tiles; tile++, row += TILE_ROWS) {
        const long slot = band.slot + row, rows = min(TILE_ROWS, band.rows - row);
        const int32_t *x = p->inputs.tiles + slot * m->words + chunk * TILE_ROWS * CHUNK_WORDS;
        Ints *kept = partial[n - first][tile];
        ahead.done += ahead.pace * count;
        ahead.pace = max(0, min(pace, lines - tile * pace));
        const int kind = !widens ? m->kind : tile ? FLOAT32 : WIDENING;
        multiply_tile(kind, rows, x, &panel, count, chunk ? kept : zeros, last ? sums : kept,
                      &ahead, wide);
        if (kind == WIDENING)
          UNROLLED for (int s = 0; s < PANEL; s++) panel.strips[s] = wide + s * DEPTH * CHUNK_WORDS;
        if (last) run_epilogue(p, &epilogue, slot, rows, sums);
      }
    }
  }
}

static void multiply_int4_group(const Matmul *p, Band band, long first, long stop, Panel after);

// A run of a band's tiles, numbered by panel and then by row. It may start and end inside a panel.
static void multiply_run(const Matmul *p, Band band, long from, long to, Panel next) {
  const long tiles = ceil_div(band.rows, TILE_ROWS);
  while (from < to) {
    const long first = from / tiles, skipped = from % tiles * TILE_ROWS;
    const long whole = (to - from) / tiles;
    long stop = first + 1;
    Band part = band;
    if (skipped || !whole) {
      long count = min(to, stop * tiles) - from;
      part.slot += skipped, part.rows = min(count * TILE_ROWS, band.rows - skipped);
    } else {
      stop = first + ceil_div(whole, ceil_div(whole, GROUP));
    }
    from = stop * tiles;
    const Panel after = from < to ? panel_at(p, band.weight, stop, 0) : next;
    (p->matrix->int4 ? multiply_int4_group : multiply_group)(p, part, first, stop, after);
  }
}

// A band's cost for each panel, in rows. Reading a panel from memory sets a floor for few rows.
INLINE long cost_of(const Matmul *p, Band band) {
  if (p->matrix->int4) return band.rows + 6;
  return max(band.rows, p->matrix->kind >= INT8 ? 30 : 15) + 6;
}

// One thread's part of a product, in units of cost from the start of its first band.
typedef struct {
  long band, from, to;
} Share;

static Share share_of(const Matmul *p, Team team) {
  const long panels = p->matrix->strips / PANEL;
  long total = 0;
  for (long i = 0; i < p->count; i++) total += panels * cost_of(p, p->bands[i]);
  Share s = {0, total * team.me / team.size, total * (team.me + 1) / team.size};
  for (long cost; s.from >= (cost = panels * cost_of(p, p->bands[s.band])); s.band++)
    s.from -= cost, s.to -= cost;
  return s;
}

static Panel first_panel(const Matmul *p, Team team) {
  const Share s = share_of(p, team);
  return panel_at(p, p->bands[s.band].weight, s.from / cost_of(p, p->bands[s.band]), 0);
}

// Every thread of a team calls this. Each takes one contiguous part, so it knows what to prefetch.
static void multiply_share(const Matmul *p, Team team) {
  if (!p->count) return;
  const long panels = p->matrix->strips / PANEL;
  for (Share s = share_of(p, team); s.to > 0; s.band++) {
    const Band band = p->bands[s.band];
    const long cost = cost_of(p, band), tiles = ceil_div(band.rows, TILE_ROWS), all = panels * cost;
    const Panel next = s.to > all ? panel_at(p, p->bands[s.band + 1].weight, 0, 0)
                                  : first_panel(p->next ? p->next : p, team);
    multiply_run(p, band, s.from * tiles / cost, min(s.to, all) * tiles / cost, next);
    s.from = 0, s.to -= all;
  }
}

// With enough rows, each thread gets its own bands, which stay in its cache from layer to layer.
static long add_own_bands(Band *bands, long rows, long threads) {
  return add_bands(bands, 0, 0, rows, rows >= 96 * threads ? threads : 1);
}

static void pack_and_multiply(const void *x, long rows, const Matmul *p, Team team) {
  FOR_MY_SHARE(row, rows, team)
    pack_row(p->matrix, element(x, row * p->matrix->inputs, p->bf16), p->bf16, p->inputs, row);
  barrier_for(team);
  multiply_share(p, team);
}

// `x` is [rows, inputs]. `out` is [rows, outputs], or half as wide with an activation.
int linear(long threads, long bf16, const Matrix *m, long rows, const void *x, long activation,
           void *out) {
  const long slots = round_up(rows, TILE_ROWS), bytes = inputs_bytes(m, slots);
  Workspace *space = take_workspace(bytes + slots / TILE_ROWS * sizeof(Band));
  if (!space) return OUT_OF_MEMORY;
  Band *bands = (Band *)(space->bytes + bytes);
  const long count = add_own_bands(bands, rows, threads);
  Matmul product = {m, inputs_at(space->bytes, m, slots), activation, out, bf16, bands, count};
#pragma omp parallel num_threads(threads)
  pack_and_multiply(x, rows, &product, all_threads());
  return return_workspace(space);
}
