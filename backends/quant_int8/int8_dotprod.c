/* ARM's dot product takes signed bytes on both sides, so nothing needs an offset. */
#include "../native/simd/neon.h"

#define PARTS 1
#define OFFSET_BYTES 0u
#define UNROLLS_TILES true
#define TILE_SUMS 16

#define weight_part(quads, part) (quads)
#define input_part(quad, part) (quad)

INLINE uvec add_dot(uvec sums, uvec weights, uvec input) {
    return (uvec)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)input);
}

#define CODE_VECS 2
#define SHORT_SUMS false
#define TABLE_ZERO 0
#define widen_short_sums(sums) (sums)
#define add_code_products(sums, codes, input, is_signed) add_dot(sums, codes, input)

INLINE uvec look_up(const int8_t table[16], uvec codes) {
    return (uvec)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)codes);
}

#include "kernels.h"

const FormatKernels int8_dotprod[N_WEIGHT_FORMATS] = INT8_KERNELS;
