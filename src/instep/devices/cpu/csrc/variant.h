/* All kernels, for the INSTRUCTIONS, LANES of a vector, element (BF16 or not) and use of AMX that the file names. */

#include <immintrin.h>
#include <math.h>
#include <sched.h>
#include <stdint.h>
#include <string.h>

#include "jobs.h"

#ifndef AMX
#define AMX 0
#endif

#define PRAGMA(...) _Pragma(#__VA_ARGS__)
#ifdef __clang__
#define USE(instructions) PRAGMA(clang attribute push(__attribute__((target(instructions))), apply_to = function))
#else
#define USE(instructions) PRAGMA(GCC target(instructions))
#endif
USE(INSTRUCTIONS)

#include "vectors.h"

#include "operands.h"
#if AMX
#include "amx_panels.h"
#else
#include "vector_panels.h"
#endif

#include "few_rows.h"
#include "matmul.h"
#include "rows.h"
#include "upright.h"

#include "cached_attention.h"
#include "packed_attention.h"
#include "matmul_parts.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const Kernel VARIANT[] = {
    {"multiply", sizeof(Matmul), multiply_part, matmul_scratch},
    {"normalize", sizeof(Norm), normalize},
    {"normalize_backward", sizeof(NormBackward), normalize_backward},
    {"rotate", sizeof(Rotation), rotate},
    {"attend", sizeof(PackedAttention), attend, attention_scratch},
    {"attend_backward", sizeof(AttentionBackward), attend_backward, attention_scratch},
    {"store_paged", sizeof(CachedAttention), store_paged},
    {"attend_paged", sizeof(CachedAttention), attend_paged, paged_attention_scratch},
    {0},
};
