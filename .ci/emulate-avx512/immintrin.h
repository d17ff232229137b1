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
