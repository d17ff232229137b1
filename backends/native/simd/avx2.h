/* AVX2 with FMA and F16C: 16 registers of 8 floats. */
#pragma once
#include <immintrin.h>

#define LANES 8
#define ACCUMULATORS 12
#include "vec.h"

INLINE vec vec_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec vec_zip(vec a, vec b, bool upper) {
    vec low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    return upper ? _mm256_permute2f128_ps(low, high, 0x31)
                 : _mm256_permute2f128_ps(low, high, 0x20);
}
INLINE vec vec_load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE vec vec_load_bf16(const void *from) {
    return (vec)((uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16);
}
INLINE halves vec_to_f16(vec x) { return (halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
