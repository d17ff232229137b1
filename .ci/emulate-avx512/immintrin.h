#pragma once
#pragma GCC system_header
#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

/* Conversions that older releases of SIMDe lack. */
#define SIXTEEN(type) type __attribute__((vector_size(16 * sizeof(type))))
#define CONVERT(x, from, to) __builtin_convertvector((SIXTEEN(from))(x), SIXTEEN(to))
#ifndef _mm512_cvtph_ps
#define _mm512_cvtph_ps(x) CONVERT(x, _Float16, float)
#endif
#ifndef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(x) ((__m512i)CONVERT(x, uint16_t, uint32_t))
#endif
#ifndef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, rounding) CONVERT(x, float, _Float16)
#endif

/* VNNI, from exact 16-bit products of the even bytes and of the odd ones. SIMDe's is far slower. */
static inline __m256i emulated_bytes_256(__m256i sums, __m256i unsigned_bytes, __m256i bytes) {
    __m256i even = _mm256_madd_epi16(_mm256_and_si256(unsigned_bytes, _mm256_set1_epi16(255)),
                                     _mm256_srai_epi16(_mm256_slli_epi16(bytes, 8), 8));
    __m256i odd =
        _mm256_madd_epi16(_mm256_srli_epi16(unsigned_bytes, 8), _mm256_srai_epi16(bytes, 8));
    return _mm256_add_epi32(sums, _mm256_add_epi32(even, odd));
}

static inline __m512i emulated_bytes_512(__m512i sums, __m512i unsigned_bytes, __m512i bytes) {
    union {
        __m512i whole;
        __m256i halves[2];
    } s = {sums}, u = {unsigned_bytes}, b = {bytes};
    for (int i = 0; i < 2; i++)
        s.halves[i] = emulated_bytes_256(s.halves[i], u.halves[i], b.halves[i]);
    return s.whole;
}

#undef _mm256_dpbusd_avx_epi32
#undef _mm512_dpbusd_epi32
#define _mm256_dpbusd_avx_epi32 emulated_bytes_256
#define _mm512_dpbusd_epi32 emulated_bytes_512

/* bf16, as Intel's manual defines it, except that subnormals are kept and NaN is not special. */
static inline SIXTEEN(uint16_t) emulated_round(__m512 x) {
    SIXTEEN(uint32_t) bits = (SIXTEEN(uint32_t))x;
    return CONVERT((bits + 0x7fff + (bits >> 16 & 1)) >> 16, uint32_t, uint16_t);
}

static inline __m512 emulated_pairs(__m512 upper, __m512 lower) {
    union {
        SIXTEEN(uint16_t) halves[2];
        __m512 whole;
    } both = {{emulated_round(lower), emulated_round(upper)}};
    return both.whole;
}

static inline __m512 emulated_dot(__m512 sums, SIXTEEN(uint32_t) a, SIXTEEN(uint32_t) b) {
    sums += (__m512)(a & 0xffff0000) * (__m512)(b & 0xffff0000);
    return sums + (__m512)(a << 16) * (__m512)(b << 16);
}

#undef _mm512_cvtne2ps_pbh
#undef _mm512_dpbf16_ps
#define _mm512_cvtne2ps_pbh emulated_pairs
#define _mm512_dpbf16_ps(sums, a, b) emulated_dot(sums, (SIXTEEN(uint32_t))a, (SIXTEEN(uint32_t))b)
