/* Any CPU: 16-bit multiplies, on the even bytes of a quad and then on the odd ones. */
#include "../native/simd/portable.h"

#define PARTS 2
#define OFFSET_BYTES 0u
#define TILE_SUMS 8

typedef int16_t pairs __attribute__((vector_size(4 * LANES)));
typedef uint16_t unsigned_pairs __attribute__((vector_size(4 * LANES)));

INLINE uvec weight_part(uvec quads, int part) {
    return (uvec)((pairs)((unsigned_pairs)quads << (part ? 0 : 8)) >> 8);
}

INLINE uint32_t input_part(uint32_t quad, int part) { return weight_part((uvec){quad}, part)[0]; }

INLINE uvec add_dot(uvec sums, uvec weights, uvec input) {
    uvec products = (uvec)((unsigned_pairs)weights * (unsigned_pairs)input);
    return sums + (uvec)((ivec)(products << 16) >> 16) + (uvec)((ivec)products >> 16);
}

#include "product.h"

const FormatKernels int8_portable[N_WEIGHT_FORMATS] = INT8_KERNELS;
