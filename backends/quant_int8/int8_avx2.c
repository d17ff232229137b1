/* AVX2's byte multiply saturates, and working round that is slower than its exact 16-bit one.
 * Read as 16 bits, two weights (a, b) are 256 b + (a + 128), and one shift leaves b. So for inputs
 * (x, y):   pair x + b (y - 256 x) = a x + b y + 128 x,   and the bias takes off the last term. */
#include "../native/simd/avx2.h"

#define PARTS 2
#define OFFSET_BYTES 0x00800080u
#define TILE_SUMS 8

INLINE uvec weight_part(uvec quads, int part) {
    __asm__("" : "+x"(quads)); /* one load serves both parts */
    return part ? (uvec)_mm256_srai_epi16((__m256i)quads, 8) : quads;
}

INLINE uint32_t input_half(uint32_t pair, int part) {
    int32_t x = (int32_t)(pair << 24) >> 24, y = (int32_t)(pair << 16) >> 24;
    return (part ? y - 256 * x : x) & 0xffff;
}

INLINE uint32_t input_part(uint32_t quad, int part) {
    return input_half(quad, part) | input_half(quad >> 16, part) << 16;
}

INLINE uvec add_dot(uvec sums, uvec weights, uvec input) {
    sums += (uvec)_mm256_madd_epi16((__m256i)weights, (__m256i)input);
    __asm__("" : "+x"(sums)); /* stops the compiler from reordering the sums into spills */
    return sums;
}

#include "product.h"

const FormatKernels int8_avx2[N_WEIGHT_FORMATS] = INT8_KERNELS;
