/* AVX-512: 32 registers of 16 floats. */
#pragma once
#include <immintrin.h>

#define LANES 16
#define ACCUMULATORS 24
#include "vec.h"

INLINE vec vec_fma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec vec_zip(vec a, vec b, bool upper) {
    ivec lanes = vec_lane_numbers(), from = lanes / 2 + lanes % 2 * LANES + upper * LANES / 2;
    return _mm512_permutex2var_ps(a, (__m512i)from, b);
}
INLINE vec vec_load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE vec vec_load_bf16(const void *from) {
    return (vec)((uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}
INLINE halves vec_to_f16(vec x) { return (halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
