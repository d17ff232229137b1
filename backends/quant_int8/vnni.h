/* The integer kernels for VNNI, of either width. The including file defines dot_bytes and
 * shuffle_bytes. VNNI multiplies unsigned bytes by signed ones, so weights are stored plus 128. */
#pragma once

#define PARTS 1
#define OFFSET_BYTES 0x80808080u
#define UNROLLS_TILES true
#define TILE_SUMS 12 /* integer sums; only AVX-512 has registers for the float ones too */

#define weight_part(quads, part) (quads)
#define input_part(quad, part) (quad)

/* in_register stops gcc from copying every sum to another register and back. */
INLINE uvec add_dot(uvec sums, uvec weights, uvec input) {
    return in_register(dot_bytes(sums, weights, input));
}

#define CODE_VECS 2
#define SHORT_SUMS false
#define TABLE_ZERO 128
#define widen_short_sums(sums) (sums)
#define add_code_products(sums, codes, input, is_signed) add_dot(sums, codes, input)

INLINE uvec look_up(const int8_t table[16], uvec codes) {
    __m128i values = _mm_loadu_si128((const __m128i *)table);
    return shuffle_bytes(_mm_xor_si128(values, _mm_set1_epi8(-128)), codes);
}

#include "kernels.h"
