// The matmul for 4-bit weights, and `--quantize int4`. See reference/int4.py.
//
// A panel's codes are unpacked into the L1 cache once, and all of a band's rows then use them there.
// For FLOAT32 inputs they become float32, and matmul.c multiplies them. For GROUPED_INT8 inputs they
// become bytes, and each step's integer sums are scaled and added up in float32.
//
//   step   16 or 32 columns, over which neither scale changes

enum { INPUT_GROUP = 32, ROTATED = 64 };                          // as in reference/int4.py
enum { AS_FLOAT32, AS_BFLOAT16, AS_FLOAT16, AS_FP8, AS_INT8 };  // the type of a weight's scales

// The rest of a `Matrix` whose `weights` hold eight codes in a word. See `PackedInt4` in int4.py.
struct Int4 {
  long fp4, group, groups;   // `groups` in each row, of `group` columns
  long type, size;           // of a scale, and its bytes
  const char *scales;        // [weights, strips, groups, LANES]
  const uint8_t *zeros;      // the same, or NULL
  const Floats *row_scales;  // [weights, strips], or NULL
};

// ---- Packing the input ----

// The largest magnitude in a group. Compared as integers, NaN is above everything and so is kept.
INLINE Floats group_peak(const Floats *v) {
  Ints peak = (Ints)splat(1e-30f);
  UNROLLED for (int i = 0; i < INPUT_GROUP / LANES; i++)
    peak = (Ints)SIMD(max_epi32)((Register)peak, (Register)((Ints)v[i] & INT32_MAX));
  UNROLLED for (int step = 1; step < LANES; step *= 2)
    peak = (Ints)SIMD(max_epi32)((Register)peak, (Register)__builtin_shuffle(peak, LANE ^ step));
  return (Floats)peak;
}

// ROTATED values of a row of `size`. Given `factors`, they are multiplied by those and rotated.
INLINE void load_block(const void *x, long first, long size, int bf16, const float *factors,
                       Floats *v) {
  UNROLLED for (int i = 0; i < ROTATED / LANES; i++) v[i] = load(x, first + i * LANES, size, bf16);
  if (!factors) return;
  UNROLLED for (int i = 0; i < ROTATED / LANES; i++)
    v[i] = mix_lanes(v[i] * load(factors, first + i * LANES, size, 0));
  mix_vectors(ROTATED / LANES, v);
}

static void pack_int4_row(const Matrix *m, const void *x, int bf16, Inputs to, long slot) {
  int32_t *row = row_of(to, m->words, slot);
  for (long first = 0; first < m->inputs; first += ROTATED) {
    Floats v[ROTATED / LANES];
    load_block(x, first, m->inputs, bf16, m->balance, v);
    if (m->kind == FLOAT32) {
      UNROLLED for (int i = 0; i < ROTATED / LANES; i++)
        *word_of(row, first + i * LANES) = (Ints)v[i];
      continue;
    }
    Ints rounded[ROTATED / LANES];
    UNROLLED for (int i = 0; i < ROTATED / LANES; i += INPUT_GROUP / LANES) {
      const Floats peak = group_peak(v + i), inverse = 127 / peak;
      *group_scale(to, m->words, slot, (first + i * LANES) / INPUT_GROUP) = peak[0] * (1.f / 127);
      UNROLLED for (int n = i; n < i + INPUT_GROUP / LANES; n++)
        rounded[n] = nearest(v[n] * inverse);
    }
    // A word of codes unpacks into its even columns and then its odd ones, so inputs lie so too.
    const Ints even_first = 0x06040200 + (LANE & 1) * 0x01010101 + (LANE & 2) * 0x04040404;
    UNROLLED for (int i = 0; i < ROTATED / LANES; i += 4)
      *word_of(row, (first + i * LANES) / 4) =
          (Ints)SIMD(shuffle_epi8)((Register)to_bytes(rounded + i, 128), (Register)even_first);
  }
}

// ---- Unpacking a panel ----

#if LANES == 16
#define LANE_BYTES(at) _mm_loadu_si128((const __m128i *)(at))
#define FROM_HALVES(halves) _mm512_cvtph_ps((__m256i)(halves))
#define WIDEN_BYTES _mm256_cvtepi8_epi16
#else
#define LANE_BYTES(at) _mm_loadl_epi64((const __m128i *)(at))
#define FROM_HALVES(halves) _mm256_cvtph_ps((__m128i)(halves))
#define WIDEN_BYTES _mm_cvtepi8_epi16
#endif

// What unpacking one strip reads, from some column on.
typedef struct {
  const Ints *codes;
  const char *scales;    // of the group that the column is in
  const uint8_t *zeros;  // the same, or NULL
  long left;             // columns in that group
  Floats factor;         // of every scale
} Strip;

INLINE Floats load_scales(const int type, const char *at) {
  if (type == AS_INT8) return to_floats((Ints)SIMD(cvtepi8_epi32)(LANE_BYTES(at)));
  if (type == AS_FP8)  // its bits, moved into a float16, give 1/256 of its value
    return FROM_HALVES((Halves)WIDEN_BYTES(LANE_BYTES(at)) << 7 & 0xbfff);
  if (type != AS_FLOAT16) return load_whole(at, type == AS_BFLOAT16);
  Halves halves;
  memcpy(&halves, at, sizeof halves);
  return FROM_HALVES(halves);
}

// Each lane's zero point, in all four of its bytes.
INLINE Register load_zeros(const uint8_t *at) {
  if (!at) return (Register){0};
  return (Register)((Ints)SIMD(cvtepi8_epi32)(LANE_BYTES(at)) * 0x01010101);
}

INLINE void advance(const Int4 *q, Strip *strip, long columns) {
  strip->codes += columns / 8;
  if (__builtin_expect(strip->left -= columns, 0)) return;
  strip->left = q->group, strip->scales += LANES * q->size;
  if (strip->zeros) strip->zeros += LANES;
}

// Each code's value, in every 16 bytes. FP4's are doubled, to make them whole.
INLINE Register value_table(const Int4 *q) {
  static const ALIGNED int8_t fp4[4 * LANES] = {0, 1,  2,  3,  4,  6,  8,  12,
                                                0, -1, -2, -3, -4, -6, -8, -12};
  if (q->fp4) return (Register)__builtin_shuffle(*(const Ints *)fp4, LANE & 3);
  const Ints codes = 0x03020100 + (LANE & 3) * 0x04040404;
  return SIMD(sub_epi8)((Register)codes, SIMD(set1_epi8)(q->zeros ? 0 : 8));
}

// The values of a word's even or odd columns, as four signed bytes.
INLINE Register values_of(Ints codes, int odd, Register table, Register zero) {
  const Words nibbles = (Words)codes >> 4 * odd & 0x0f0f0f0f;
  return SIMD(sub_epi8)(SIMD(shuffle_epi8)(table, (Register)nibbles), zero);
}

// Without VNNI, a step's sums are kept in 16 bits, which saves a multiplication for each word. They
// reach 16 * 255 * 8 in eight words, and with zero points or FP4, 8 * 255 * 15 in four.
INLINE int step_words(const Int4 *q) {
  return q->fp4 || q->group % INPUT_GROUP || (q->zeros && !VNNI) ? 4 : 8;
}

INLINE Floats step_total(Ints sums) { return to_floats(to_32_bits(sums)); }

// An unpacked step is PANEL vectors of each of these, and then as many for each word of weights.
enum { SCALE, OFFSET, WEIGHTS };  // the offset undoes the 128 that is added to each input

// Unpacks `count` columns in steps of `words`.
INLINE void unpack_bytes(const int words, const int type, const Int4 *q, Strip strip, long count,
                         Register table, Ints *to) {
  for (; count; count -= 4 * words, to += (WEIGHTS + words) * PANEL) {
    const Register zero = load_zeros(strip.zeros);
    Register negated = {0};  // eight values add up to 120 at most
    UNROLLED for (int word = 0; word < words; word++) {
      const Register values = values_of(strip.codes[word / 2], word % 2, table, zero);
      to[(WEIGHTS + word) * PANEL] = (Ints)values, negated = SIMD(sub_epi8)(negated, values);
    }
    const Floats scale = load_scales(type, strip.scales) * strip.factor;
    const Ints shift = (Ints)SIMD(set1_epi8)(-128);
    const Floats offset = step_total(first_byte_products(shift, (Ints)negated));
    to[SCALE * PANEL] = (Ints)scale, to[OFFSET * PANEL] = (Ints)(offset * scale);
    advance(q, &strip, 4 * words);
  }
}

// The same, to one float32 vector for each column.
INLINE void unpack_floats(const Int4 *q, Strip strip, long count, Register table, Ints *to) {
  for (; count; count -= 8, to += 8) {
    const Floats scale = load_scales(q->type, strip.scales) * strip.factor;
    const Register zero = load_zeros(strip.zeros);
    const Ints codes = *strip.codes;
    UNROLLED for (int i = 0; i < 8; i++) {
      const Words values = (Words)values_of(codes, i % 2, table, zero);
      to[i] = (Ints)(to_floats((Ints)(values << (24 - i / 2 * 8)) >> 24) * scale);
    }
    advance(q, &strip, 8);
  }
}

// ---- The micro-kernel for GROUPED_INT8 ----

enum { PACED_WORDS = 128 };  // it prefetches `Prefetch.pace` lines with this many words

INLINE void multiply_step(const int words, const int rows, const int32_t *x, const float *scales,
                          const Ints *step, Floats *sums) {
  Ints acc[TILE_ROWS][PANEL];
  __asm__("" ::: "memory");  // or the compiler keeps a second copy of `sums` on the stack
  UNROLLED for (int word = 0; word < words; word++)
    UNROLLED for (int row = 0; row < rows; row++) {
      const Ints input = (Ints)SIMD(set1_epi32)(x[row * CHUNK_WORDS + word]);
      UNROLLED for (int s = 0; s < PANEL; s++) {
        const Ints weights = step[(WEIGHTS + word) * PANEL + s];
        acc[row][s] = word ? add_byte_products(acc[row][s], input, weights)
                           : first_byte_products(input, weights);
      }
    }
  UNROLLED for (int row = 0; row < rows; row++)
    UNROLLED for (int s = 0; s < PANEL; s++) {
      const Floats *own = (const Floats *)step + s, total = step_total(acc[row][s]);
      const Floats weighted = SIMD(fmadd_ps)(total, own[SCALE * PANEL], own[OFFSET * PANEL]);
      sums[row * PANEL + s] = SIMD(fmadd_ps)(weighted, splat(scales[row]), sums[row * PANEL + s]);
    }
}

INLINE void multiply_steps_fixed(const int words, const int rows, const int32_t *x,
                                 const float *scales, const Ints *step, long chunks, Floats *sums,
                                 const Prefetch *ahead) {
  for (unsigned long group = 1, line = ahead->done; group <= 2 * chunks; group++) {
    for (; line < ahead->done + ahead->pace * group * 8 / PACED_WORDS; line++)
      UNROLLED for (int s = 0; s < PANEL; s++)
        __builtin_prefetch((char *)ahead->panel.strips[s] + line * LINE, 0, 2);
    UNROLLED for (int word = 0; word < 8; word += words, step += (WEIGHTS + words) * PANEL)
      multiply_step(words, rows, x + word, scales, step, sums);
    x += group % 2 ? 8 : TILE_ROWS * CHUNK_WORDS - 8, scales += TILE_ROWS;
  }
}

#define STEPS(ROWS)                                                                             \
  case ROWS:                                                                                    \
    if (words == 8) multiply_steps_fixed(8, ROWS, tile, scales, unpacked, chunks, sums, ahead); \
    else multiply_steps_fixed(4, ROWS, tile, scales, unpacked, chunks, sums, ahead);            \
    break;

// sums += tile * unpacked, as [rows, PANEL] vectors.
NOINLINE void multiply_steps(int words, int rows, const int32_t *tile, const float *scales,
                             const Ints *unpacked, long chunks, Floats *sums,
                             const Prefetch *ahead) {
  switch (rows) { STEPS(1) STEPS(2) STEPS(3) STEPS(4) STEPS(5) STEPS(6) }
}

// ---- Blocking ----

enum { INT4_DEPTH = 8 };  // chunks that are unpacked at once

INLINE unsigned chunk_columns(const Matrix *m) { return CHUNK_WORDS * (m->kind == FLOAT32 ? 1 : 4); }

// The usual schemes get loops of their own.
#define UNPACK(WORDS, TYPE)                                       \
  if (step_words(&q) == WORDS && q.type == TYPE && !q.zeros) {    \
    strip.zeros = NULL;                                           \
    unpack_bytes(WORDS, TYPE, &q, strip, columns, table, to + s); \
    continue;                                                     \
  }

// Unpacks `count` chunks of panel `n`. Returns its strips, which only FLOAT32 has.
NOINLINE Panel unpack_panel(const Matmul *p, long weight, long n, unsigned chunk, long count,
                            Register table, Ints *to) {
  const Int4 q = *p->matrix->int4;  // a copy, which the stores cannot change
  const unsigned first = chunk * chunk_columns(p->matrix), group = first / (unsigned)q.group;
  const long columns = count * chunk_columns(p->matrix);
  Panel panel = panel_at(p, weight, n, chunk);
  for (int s = 0; s < PANEL; s++) {
    const long own = strip_of(p, weight, n, s), index = (own * q.groups + group) * LANES;
    Strip strip = {panel.strips[s], q.scales + index * q.size, q.zeros ? q.zeros + index : NULL,
                   (group + 1) * q.group - first, q.row_scales ? q.row_scales[own] : splat(1)};
    strip.factor *= (q.type == AS_FP8 ? 256 : 1) * (q.fp4 ? 0.5f : 1);
    if (p->matrix->kind == FLOAT32) {
      panel.strips[s] = to + s * INT4_DEPTH * CHUNK_WORDS;
      unpack_floats(&q, strip, columns, table, (Ints *)panel.strips[s]);
      continue;
    }
    UNPACK(4, AS_FP8) UNPACK(8, AS_INT8) UNPACK(8, AS_BFLOAT16) UNPACK(8, AS_FLOAT16)
    if (step_words(&q) == 8) unpack_bytes(8, q.type, &q, strip, columns, table, to + s);
    else unpack_bytes(4, q.type, &q, strip, columns, table, to + s);
  }
  return panel;
}

// Prefetches the scales and zero points of `count` chunks of panel `n`.
INLINE void prefetch_groups(const Matmul *p, long weight, long n, long chunk, long count) {
  const Int4 *q = p->matrix->int4;
  const unsigned columns = chunk_columns(p->matrix);
  const unsigned first = (unsigned)chunk * columns / (unsigned)q->group;
  const unsigned groups = (unsigned)count * columns / (unsigned)q->group + 1;
  UNROLLED for (int s = 0; s < PANEL; s++) {
    const long strip = strip_of(p, weight, n, s), index = (strip * q->groups + first) * LANES;
    for (long at = 0; at < groups * LANES * q->size; at += LINE)
      __builtin_prefetch(q->scales + index * q->size + at, 0, 2);
    for (long at = 0; q->zeros && at < groups * LANES; at += LINE)
      __builtin_prefetch(q->zeros + index + at, 0, 2);
    if (q->row_scales) __builtin_prefetch(q->row_scales + strip, 0, 2);
  }
}

// As `multiply_group`.
static void multiply_int4_group(const Matmul *p, Band band, long first, long stop, Panel after) {
  Ints partial[GROUP][BAND_TILES][TILE_ROWS * PANEL];
  Ints unpacked[INT4_DEPTH * CHUNK_WORDS / 4 * (WEIGHTS + 4) * PANEL];
  const Matrix *m = p->matrix;
  const Register table = value_table(m->int4);
  const long tiles = ceil_div(band.rows, TILE_ROWS), chunks = m->words / CHUNK_WORDS;
  const long depth = ceil_div(chunks, ceil_div(chunks, INT4_DEPTH * 8 / LANES));
  const long paced_words = m->kind == FLOAT32 ? CHUNK_WORDS : PACED_WORDS;
  const long lines = stored_words(m, paced_words) * sizeof(Ints) / LINE;
  const long pace = ceil_div(lines, tiles);
  for (long chunk = 0; chunk < chunks; chunk += depth) {
    const long count = min(depth, chunks - chunk), last = chunk + count == chunks;
    for (long n = first; n < stop; n++) {
      const long next = n + 1 < stop || last ? n + 1 : first;
      const long next_chunk = n + 1 < stop ? chunk : last ? 0 : chunk + count;
      Prefetch ahead = {next == stop ? after : panel_at(p, band.weight, next, next_chunk), 0, 0};
      prefetch_groups(p, band.weight, next, next_chunk, depth);
      const Panel panel = unpack_panel(p, band.weight, n, chunk, count, table, unpacked);
      Epilogue epilogue;
      if (last) prepare_epilogue(p, band.weight, n, &epilogue);
      for (long tile = 0, row = 0; tile < tiles; tile++, row += TILE_ROWS) {
        const long slot = band.slot + row, rows = min(TILE_ROWS, band.rows - row);
        const int32_t *x = p->inputs.tiles + slot * m->words + chunk * TILE_ROWS * CHUNK_WORDS;
        Ints *sums = partial[n - first][tile];
        ahead.done += ahead.pace * count * CHUNK_WORDS / paced_words;
        ahead.pace = max(0, min(pace, lines - tile * pace));
        if (!chunk) UNROLLED for (int i = 0; i < TILE_ROWS * PANEL; i++) sums[i] = (Ints){0};
        if (m->kind == FLOAT32)
          multiply_tile(FLOAT32, rows, x, &panel, count, sums, sums, &ahead, NULL);
        else
          multiply_steps(step_words(m->int4), rows, x,
                         group_scale(p->inputs, m->words, slot, 2 * chunk), unpacked, count,
                         (Floats *)sums, &ahead);
        if (last) run_epilogue(p, &epilogue, slot, rows, sums);
      }
    }
  }
}

// ---- Rounding a weight: see `round_rows` ----

enum { GROUP_VECTORS = INPUT_GROUP / LANES };

INLINE Floats nearest_value(Floats v) {
  return to_floats(nearest(SIMD(min_ps)(vmax(v, splat(-8)), splat(7))));
}

INLINE float best_scale(const Floats *group) {
  const Floats peak = group_peak(group);
  Floats highest = group[0], relative[GROUP_VECTORS];
  UNROLLED for (int i = 1; i < GROUP_VECTORS; i++) highest = vmax(highest, group[i]);
  const float extreme = largest_of(highest) == peak[0] ? peak[0] : -peak[0];
  UNROLLED for (int i = 0; i < GROUP_VECTORS; i++) relative[i] = group[i] * (1 / extreme);
  float best = 0, scale = 0;
  UNROLLED for (int trial = 0; trial < 5; trial++) {
    Floats products = {0}, squares = {0};
    UNROLLED for (int i = 0; i < GROUP_VECTORS; i++) {
      const Floats values = nearest_value(relative[i] * (-7 - 0.5f * trial));
      products += values * relative[i], squares += values * values;
    }
    const float product = sum_of(products), energy = sum_of(squares);
    const float fitted = product / (energy < 1 ? 1 : energy), gain = fitted * product;
    scale = gain > best ? fitted : scale, best = gain > best ? gain : best;
  }
  return scale * extreme;
}

// `x` is [rows, size] and `factors` is [size]. The others are an `Int4Tensor`'s, for rows that are
// padded to whole blocks.
int round_int4(long threads, long bf16, long rows, long size, const void *x, const float *factors,
               uint8_t *codes, int8_t *scales, float *row_scales) {
  const long columns = round_up(size, ROTATED), groups = columns / INPUT_GROUP;
#pragma omp parallel for num_threads(threads) if (rows * size >= WORTH_THREADS)
  for (long row = 0; row < rows; row++) {
    ALIGNED Floats rotated[columns / LANES];
    float best[groups], largest = 1e-30f;
    for (long first = 0; first < columns; first += ROTATED)
      load_block(element(x, row * size, bf16), first, size, bf16, factors, rotated + first / LANES);
    for (long g = 0; g < groups; g++) {
      best[g] = best_scale(rotated + g * GROUP_VECTORS);
      if (fabsf(best[g]) > largest || best[g] != best[g]) largest = fabsf(best[g]);
    }
    row_scales[row] = largest / 127;
    for (long g = 0; g < groups; g++) {
      const int steps = nearest(splat(best[g] / row_scales[row]))[0];
      scales[row * groups + g] = steps ? steps : 1;
      const float inverse = 1 / (scales[row * groups + g] * row_scales[row]);
      UNROLLED for (int i = 0; i < GROUP_VECTORS; i++) {
        const Ints own = nearest(nearest_value(rotated[g * GROUP_VECTORS + i] * inverse)) + 8;
        const Ints pairs = own | __builtin_shuffle(own, LANE ^ 1) << 4;
        uint8_t *to = codes + (row * columns + g * INPUT_GROUP + i * LANES) / 2;
        UNROLLED for (int lane = 0; lane < LANES; lane += 2) to[lane / 2] = pairs[lane];
      }
    }
  }
  return DONE;
}
