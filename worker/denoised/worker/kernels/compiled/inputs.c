// The two sides of a matmul, as the tiles read them. A word is one float32, or four int8 values.

enum { FLOAT32, BFLOAT16, INT8 };
enum { TILE_ROWS = 6, PANEL = LANES / 4 };  // rows and strips whose sums fill the registers
enum { CHUNK_WORDS = LINE / 4 };

// One or more weights of one shape. A strip is a vector's worth of outputs. See matmul.py.
typedef struct {
  long kind, inputs, outputs;
  long words;           // in a row of the input, padded to whole chunks
  long strips;          // in each weight: whole panels
  const Ints *weights;  // [weights, strips, words]; in bfloat16, two inputs share a word
  const Floats *bias;   // [weights, strips], or NULL
  // For int8 alone: see `Rounded` in int8.py.
  long block, levels;
  const float *mean, *balance;
  const Floats *scales;  // [weights, strips]
  const Ints *offsets;   // what shifting the input to unsigned bytes adds to each sum
} Matrix;

typedef struct {
  float scale, shift;
} Rounding;

// Rows, each in a slot.
typedef struct {
  int32_t *tiles;  // [tiles, chunks, TILE_ROWS, CHUNK_WORDS]
  Rounding *roundings;
} Inputs;

static long inputs_bytes(const Matrix *m, long slots) {
  return padded(slots * (m->words * 4 + sizeof(Rounding)), LINE);
}

static Inputs inputs_at(char *bytes, const Matrix *m, long slots) {
  return (Inputs){(int32_t *)bytes, (Rounding *)(bytes + slots * m->words * 4)};
}

INLINE void store_bytes(uint8_t *to, Ints v) {
#if LANES == 16
  _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((Register)v));
#else
  __m128i low = _mm256_castsi256_si128((Register)v);
  __m128i high = _mm256_extracti128_si256((Register)v, 1);
  __m128i shorts = _mm_packus_epi32(low, high);
  _mm_storel_epi64((void *)to, _mm_packus_epi16(shorts, shorts));
#endif
}

// The Hadamard transform of each vector's lanes.
INLINE Floats mix_lanes(Floats v) {
  UNROLLED for (int step = 1; step < LANES; step *= 2)
    v = v * where((LANE & step) == 0, splat(1), splat(-1)) + __builtin_shuffle(v, LANE ^ step);
  return v;
}

INLINE void mix_vectors(Floats *v, long count, long step) {
  for (long first = 0; first < count; first += 2 * step)
    for (long i = first; i < first + step; i++) {
      Floats a = v[i], b = v[i + step];
      v[i] = a + b, v[i + step] = a - b;
    }
}

// A NaN anywhere in the row reaches every output through the shift.
static Rounding round_row(const Matrix *m, const void *x, int half, uint8_t *bytes) {
  const long count = 4 * m->words / LANES, inputs = m->inputs, block = m->block / LANES;
  const int levels = m->levels;
  ALIGNED Floats turned[count];
  Floats shifts[4] = {0}, peaks[4] = {0};
  for (long first = 0; first < count; first += 4) {
    Floats v[4];
    UNROLLED for (int i = 0; i < 4; i++) {
      Floats given = load(x, (first + i) * LANES, inputs, half);
      shifts[i] += given * ((const Floats *)m->mean)[first + i];
      v[i] = mix_lanes(given * ((const Floats *)m->balance)[first + i]);
    }
    Floats a = v[0] + v[1], b = v[0] - v[1], c = v[2] + v[3], d = v[2] - v[3], *to = turned + first;
    to[0] = a + c, to[1] = b + d, to[2] = a - c, to[3] = b - d;
  }
  for (long step = 4; step < block; step *= 2) mix_vectors(turned, count, step);
  for (long first = 0; first < count; first += 4)
    UNROLLED for (int i = 0; i < 4; i++)
      peaks[i] = larger(peaks[i], (Floats)((Ints)turned[first + i] & INT32_MAX));
  Floats peak = larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3]));
  float scale = largest_of(larger(peak, splat(1e-30f))) / levels, inverse = 1 / scale;
  for (long i = 0; i < count; i++)
    store_bytes(bytes + i * LANES, (Ints)SIMD(cvtps_epi32)(turned[i] * inverse) + levels);
  return (Rounding){scale, sum_of(shifts[0] + shifts[1] + shifts[2] + shifts[3])};
}

// Put one row in each of the given slots.
static void place_row(const Matrix *m, const void *x, int half, Inputs to, const long *slots,
                      long count) {
  const long words = m->words;
  ALIGNED uint8_t bytes[4 * words];
  Rounding rounding = {1, 0};
  long size = m->inputs;
  if (m->kind == INT8) rounding = round_row(m, x, half, bytes), x = bytes, half = 0, size = words;
  for (long n = 0; n < count; n++) {
    long slot = slots[n], row = slot % TILE_ROWS;
    int32_t *first = to.tiles + (slot - row) * words + row * CHUNK_WORDS;
    to.roundings[slot] = rounding;
    for (long word = 0; word < words; word += CHUNK_WORDS)
      UNROLLED for (int i = 0; i < CHUNK_WORDS; i += LANES)
        *(Floats *)(first + word * TILE_ROWS + i) = load(x, word + i, size, half);
  }
}
