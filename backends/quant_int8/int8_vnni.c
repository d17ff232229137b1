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

#include "product.h"

const FormatKernels int8_vnni[N_WEIGHT_FORMATS] = INT8_KERNELS;
