/* ARM's dot product takes signed bytes on both sides, so nothing needs an offset. */
#include "../native/simd/neon.h"

#define PARTS 1
#define OFFSET_BYTES 0u
#define TILE_SUMS 16

#define weight_part(quads, part) (quads)
#define input_part(quad, part) (quad)

INLINE uvec add_dot(uvec sums, uvec weights, uvec input) {
    return (uvec)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)input);
}

#include "product.h"

const FormatKernels int8_dotprod[N_WEIGHT_FORMATS] = INT8_KERNELS;
