/* AVX2's byte multiply saturates, and working round that is slower than its exact 16-bit one.
 * Read as 16 bits, two weights (a, b) are 256 b + (a + 128), and one shift leaves b. So for inputs
 * (x, y):   pair x + b (y - 256 x) = a x + b y + 128 x,   and the bias takes off the last term. */
#include "../native/simd/avx2.h"

#define PARTS 2
#define OFFSET_BYTES 0x00800080u
#define UNROLLS_TILES true
#define TILE_SUMS 12 /* Integer sums fill the registers, and float ones wait in the cache. */

INLINE uvec weight_part(uvec quads, int part) {
    quads = in_register(quads); /* one load serves both parts */
    return part ? (uvec)_mm256_srai_epi16((__m256i)quads, 8) : quads;
}

INLINE uint32_t input_half(uint32_t pair, int part) {
    int32_t x = (int32_t)(pair << 24) >> 24, y = (int32_t)(pair << 16) >> 24;
    return (part ? y - 256 * x : x) & 0xffff;
}

INLINE uint32_t input_part(uint32_t quad, int part) {
    return input_half(quad, part) | input_half(quad >> 16, part) << 16;
}

/* in_register stops the compiler from reordering the sums into spills. */
INLINE uvec add_dot(uvec sums, uvec weights, uvec input) {
    return in_register(sums + (uvec)_mm256_madd_epi16((__m256i)weights, (__m256i)input));
}

/* Codes of 4 to 6 bits are too small to saturate, so they do use the byte multiply. */
#define CODE_VECS 2
#define SHORT_SUMS true
#define TABLE_ZERO 0

INLINE uvec add_code_products(uvec sums, uvec codes, uvec input, bool is_signed) {
    __m256i w = (__m256i)codes, x = (__m256i)input;
    if (is_signed) x = _mm256_sign_epi8(x, w), w = _mm256_abs_epi8(w);
    return in_register((uvec)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16(w, x)));
}

INLINE uvec widen_short_sums(uvec sums) {
    return (uvec)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

INLINE uvec look_up(const int8_t table[16], uvec codes) {
    __m256i values = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
    return (uvec)_mm256_shuffle_epi8(values, (__m256i)codes);
}

#include "kernels.h"

const FormatKernels int8_avx2[N_WEIGHT_FORMATS] = INT8_KERNELS;
