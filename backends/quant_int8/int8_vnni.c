/* AVX-512 VNNI multiplies unsigned bytes by signed ones, so every weight is stored plus 128. */
#include "../native/simd/avx512.h"

#define PARTS 1
#define OFFSET_BYTES 0x80808080u
#define TILE_SUMS 12 /* with as many integer sums beside them */

#define weight_part(quads, part) (quads)
#define input_part(quad, part) (quad)

INLINE uvec add_dot(uvec sums, uvec weights, uvec input) {
    return (uvec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)input);
}

#define CODE_VECS 2
#define SHORT_SUMS false
#define TABLE_ZERO 128
#define widen_short_sums(sums) (sums)
#define add_code_products(sums, codes, input, is_signed) add_dot(sums, codes, input)

INLINE uvec look_up(const int8_t table[16], uvec codes) {
    __m512i values = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table));
    return (uvec)_mm512_shuffle_epi8((__m512i)((uvec)values ^ OFFSET_BYTES), (__m512i)codes);
}

#include "kernels.h"

const FormatKernels int8_vnni[N_WEIGHT_FORMATS] = INT8_KERNELS;
