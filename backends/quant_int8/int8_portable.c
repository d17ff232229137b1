/* Any CPU: 16-bit multiplies, on the even bytes of a quad and then on the odd ones. */
#include "../native/simd/portable.h"

#define PARTS 2
#define OFFSET_BYTES 0u
#define UNROLLS_TILES false /* that would gain little here, and take long to compile */
#define TILE_SUMS 8

typedef int16_t pairs __attribute__((vector_size(4 * LANES)));
typedef uint16_t unsigned_pairs __attribute__((vector_size(4 * LANES)));

INLINE uvec weight_part(uvec quads, int part) {
    return (uvec)((pairs)((unsigned_pairs)quads << (part ? 0 : 8)) >> 8);
}

INLINE uint32_t input_part(uint32_t quad, int part) { return weight_part((uvec){quad}, part)[0]; }

INLINE uvec widen_short_sums(uvec sums) {
    return (uvec)((ivec)(sums << 16) >> 16) + (uvec)((ivec)sums >> 16);
}

INLINE uvec add_dot(uvec sums, uvec weights, uvec input) {
    return sums + widen_short_sums((uvec)((unsigned_pairs)weights * (unsigned_pairs)input));
}

#define CODE_VECS 1
#define SHORT_SUMS true
#define TABLE_ZERO 0

INLINE uvec add_code_products(uvec sums, uvec codes, uvec input, bool is_signed) {
    (void)is_signed;
    unsigned_pairs total = (unsigned_pairs)sums;
    UNROLLED (part, PARTS)
        total +=
            (unsigned_pairs)weight_part(codes, part) * (unsigned_pairs)weight_part(input, part);
    return (uvec)total;
}

INLINE uvec look_up(const int8_t table[16], uvec codes) {
    uint8_t bytes[sizeof codes];
    memcpy(bytes, &codes, sizeof bytes);
    ROLLED (i, (int)sizeof bytes) bytes[i] = table[bytes[i]];
    return (uvec)vec_load(bytes);
}

#include "kernels.h"

const FormatKernels int8_portable[N_WEIGHT_FORMATS] = INT8_KERNELS;
