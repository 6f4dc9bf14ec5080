// Packing a weight for the matmul, straight from the checkpoint's rows. See `PackedWeight`.

// `rows` points to `count` rows of `size` values. For each `height` of them, `sums`, [2, size],
// gets the column sums of (row - rows[0]) and of its square. Subtracting the first row keeps a
// large mean from swamping the variance.
int column_sums(long threads, long bf16, long count, long size, const void *const *rows,
                long height, float *sums) {
#pragma omp parallel for num_threads(threads) if (count * size >= WORTH_THREADS)
  for (long first = 0; first < count; first += height) {
    float *sum = sums + first / height * 2 * size, *squared = sum + size;
    memset(sum, 0, 2 * size * sizeof(float));
    for (long row = first; row < min(first + height, count); row++)
      for (long i = 0; i < size; i += LANES) {
        Floats v = load(rows[row], i, size, bf16) - load(rows[0], i, size, bf16);
        store(sum, i, size, 0, load(sum, i, size, 0) + v);
        store(squared, i, size, 0, load(squared, i, size, 0) + v * v);
      }
  }
  return DONE;
}

// A weight's row is packed as an input's is. For int8, its mean is subtracted first, and `pack` has
// inverted the balance.
static void pack_weight_row(const Matrix *m, const void *row, int bf16, Inputs to, long slot) {
  if (m->kind != INT8) {
    pack_row(m, row, bf16, to, slot);
    return;
  }
  const long count = 4 * m->words / LANES;
  ALIGNED Floats centred[count];
  for (long i = 0; i < count; i++)
    centred[i] = load(row, i * LANES, m->inputs, bf16) - ((const Floats *)m->mean)[i];
  to.row_scales[slot] = quantize_row(m, centred, 0, m->run_limit, row_of(to, m->words, slot));
}

// Transposes a strip's rows into `words` vectors. For int8, returns each row's sum.
static Ints store_strip(const Matrix *m, Inputs from, const void *const *rows, long words,
                        Ints *strip) {
  const Register shift = SIMD(set1_epi8)(m->levels), ones = SIMD(set1_epi8)(1);
  Ints sums = {0};
  for (long word = 0; word < words; word += LANES) {
    Floats square[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) {
      Register given = (Register)*word_of(row_of(from, m->words, i), word);
      square[i] = rows[i] ? (Floats)SIMD(sub_epi8)(given, shift) : splat(0);
    }
    transpose(square);
    for (long i = 0; i < min(LANES, words - word); i++) {
      strip[word + i] = (Ints)square[i];
      Register pairs = SIMD(maddubs_epi16)(ones, (Register)square[i]);
      sums += (Ints)SIMD(madd_epi16)(pairs, SIMD(set1_epi16)(1));
    }
  }
  return sums;
}

// Fills the weights of `target`, and for int8 its scales and offsets. `rows` has LANES rows for
// each of `strips`, with NULL for padding. Each takes `words` words.
int pack(long threads, long bf16, const Matrix *target, long strips, const void *const *rows,
         long words) {
  Matrix m = *target;
  m.words = round_up(words, CHUNK_WORDS);
  if (m.kind == BFLOAT16) m.kind = BF16_DOT;  // they are stored alike
  ALIGNED float inverse[m.kind == INT8 ? 4 * words : 1];
  if (m.kind == INT8) {
    for (long i = 0; i < 4 * words; i++) inverse[i] = i < m.inputs ? 1 / m.balance[i] : 0;
    m.balance = inverse;
  }
  const long slots = round_up(LANES, TILE_ROWS), bytes = inputs_bytes(&m, slots);
  Workspace *space = take_workspace(threads * bytes);
  if (!space) return OUT_OF_MEMORY;
#pragma omp parallel for num_threads(threads) if (strips * LANES * m.inputs >= WORTH_THREADS)
  for (long n = 0; n < strips; n++) {
    const void *const *own = rows + n * LANES;
    Inputs packed = inputs_at(space->bytes + omp_get_thread_num() * bytes, &m, slots);
    for (int i = 0; i < LANES; i++)
      if (own[i]) pack_weight_row(&m, own[i], bf16, packed, i);
    Ints sums = store_strip(&m, packed, own, words, (Ints *)m.weights + n * words);
    if (m.kind != INT8) continue;
    ((Ints *)m.offsets)[n] = sums * (int)m.levels;
    for (int i = 0; i < LANES; i++)
      ((Floats *)m.scales)[n][i] = own[i] ? packed.row_scales[i].scale / m.block : 0;
  }
  return return_workspace(space);
}
