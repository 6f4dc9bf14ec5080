// A whole mixture in one call. Each expert's rows get consecutive slots, and one pass over it.

// `chosen` and `shares` are [rows, k].
int experts(long threads, long half, const Matrix *gate_up, const Matrix *down, long count,
            long activation, long rows, long k, const void *x, const int64_t *chosen,
            const float *shares, void *out) {
  const long hidden = gate_up->inputs, width = down->inputs;
  long sizes[count], next_slot[count], slots = 0;
  memset(sizes, 0, sizeof sizes);
  for (long i = 0; i < rows * k; i++) sizes[chosen[i]]++;
  for (long e = 0; e < count; e++) next_slot[e] = slots, slots += padded(sizes[e], TILE_ROWS);

  // The second product's output takes the place of the first one's input.
  const long outer = most(inputs_bytes(gate_up, slots), padded(slots * hidden * 4, LINE));
  const long inner = inputs_bytes(down, slots), gates = padded(slots * width * 4, LINE);
  Workspace *space = borrow(outer + inner + gates + slots * (sizeof(long) + sizeof(Band)));
  if (!space) return OUT_OF_MEMORY;
  float *results = (float *)space->bytes, *between = (float *)(space->bytes + outer + inner);
  long *slot_of = (long *)(space->bytes + outer + inner + gates), used = 0;
  Band *bands = (Band *)(slot_of + slots);
  for (long e = 0; e < count; e++) used += add_bands(bands + used, e, next_slot[e], sizes[e], 1);
  for (long i = 0; i < rows * k; i++) slot_of[i] = next_slot[chosen[i]]++;
  Inputs first = inputs_at(space->bytes, gate_up, slots);
  Inputs second = inputs_at(space->bytes + outer, down, slots);

#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (long row = 0; row < rows; row++)
      place_row(gate_up, element(x, row * hidden, half), half, first, slot_of + row * k, k);
    multiply_share(&(Product){gate_up, first, activation, between, 0, bands, used});
#pragma omp barrier
#pragma omp for
    for (long i = 0; i < rows * k; i++)
      place_row(down, between + slot_of[i] * width, 0, second, slot_of + i, 1);
    multiply_share(&(Product){down, second, NO_GATE, results, 0, bands, used});
#pragma omp barrier
#pragma omp for nowait
    for (long row = 0; row < rows; row++)
      for (long column = 0; column < hidden; column += LANES) {
        Floats sum = {0};
        for (long i = row * k; i < (row + 1) * k; i++)
          sum += shares[i] * load(results + slot_of[i] * hidden, column, hidden, 0);
        store(element(out, row * hidden, half), column, hidden, half, sum);
      }
  }
  return give_back(space);
}
