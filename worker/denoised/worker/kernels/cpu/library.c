// The CPU kernels, as one translation unit, so that the intrinsics' header is parsed once. Each
// file uses the ones before it. build.py defines LANES, VNNI and BF16: see `Instructions`.
//
// Python calls the functions that are not static. Each takes the number of threads first, and
// returns DONE or OUT_OF_MEMORY. All arrays are contiguous. A `void *` array holds bfloat16 if its
// `bf16` flag is set, and float32 otherwise.

#include "vectors.h"

#include "rowwise.c"
#include "matmul.c"
#include "pack.c"
#include "int4.c"
#include "experts.c"
#include "attention.c"
#include "layer.c"
#include "scores.c"
