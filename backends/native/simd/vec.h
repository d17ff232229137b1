/* A vector of LANES floats, with C's operators. Kernels are written once in these terms; the
 * header of an instruction set defines LANES, includes this, and adds what has no operator. */
#pragma once
#include <stdint.h>
#include <string.h>

#include "../formats.h"

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
typedef vec unaligned_vec __attribute__((aligned(1), may_alias));

enum { PANEL_VECS = PANEL / LANES };

#define INLINE static inline __attribute__((always_inline))
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define UNROLLED ROLLED /* With a sanitizer's checks, unrolled tiles take minutes to compile. */
#elif defined(__clang__)
#define UNROLLED(i, n) _Pragma("clang loop unroll(full)") for (int i = 0; i < (n); i++)
#else
#define UNROLLED(i, n) _Pragma("GCC unroll 32") for (int i = 0; i < (n); i++)
#endif
#define ROLLED(i, n) _Pragma("GCC unroll 1") for (int i = 0; i < (n); i++)

INLINE vec vec_fma(vec a, vec b, vec c); /* a b + c */
INLINE vec vec_max(vec a, vec b);
INLINE vec vec_zip(vec a, vec b, bool upper); /* a[0], b[0], a[1]... from one half of each */
INLINE vec vec_load_f16(const void *from);
INLINE vec vec_load_bf16(const void *from);
INLINE halves vec_to_f16(vec x); /* to nearest, ties to even; x is within range */

/* The same value, which the compiler must take from a register and cannot see through. */
INLINE uvec in_register(uvec x) {
#if LANES == 8 || (LANES == 16 && defined(__AVX512F__))
    __asm__("" : "+v"(x));
#endif
    return x;
}

INLINE vec vec_splat(float value) { return value - (vec){0}; }

INLINE vec vec_load(const void *from) { return *(const unaligned_vec *)from; }
INLINE void vec_store(void *to, vec value) { *(unaligned_vec *)to = value; }

/* The index-th vector of an array of numbers of any type. */
INLINE vec vec_load_as_f32(const char *from, int index, NumberType type) {
    from += index * LANES * number_bytes(type);
    if (type == FLOAT32) return vec_load(from);
    return type == FLOAT16 ? vec_load_f16(from) : vec_load_bf16(from);
}

INLINE vec vec_select(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

INLINE vec vec_abs(vec x) { return (vec)((ivec)x & INT32_MAX); }

INLINE ivec vec_lane_numbers(void) {
    ivec numbers = {0};
    UNROLLED (lane, LANES) numbers[lane] = lane;
    return numbers;
}

INLINE float vec_sum(vec x) {
    float total = 0;
    UNROLLED (i, LANES / 4) total += (x[4 * i] + x[4 * i + 2]) + (x[4 * i + 1] + x[4 * i + 3]);
    return total;
}

INLINE float vec_max_lane(vec x) {
    float largest = x[0];
    UNROLLED (lane, LANES) largest = x[lane] > largest ? x[lane] : largest;
    return largest;
}

/* exp(x) for x <= 0, as 2^n exp(r) with |r| <= ln(2) / 2; relative error under 3e-7.
 * ln(2) is split in two as in Cephes's expf, so that n times the larger part is exact.
 * Below -64 it gives 0, which keeps slow subnormals out of the products that follow. */
INLINE vec vec_exp(vec x) {
    const vec rounder = vec_splat(0x1.8p23f); /* adding it leaves an integer in the low bits */
    vec shifted = vec_fma(x, vec_splat(1.44269504f), rounder), n = shifted - rounder;
    vec r = vec_fma(n, vec_splat(2.12194440e-4f), vec_fma(n, vec_splat(-0.693359375f), x));
    const float taylor[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    vec series = vec_splat(1 / 720.f);
    UNROLLED (i, 6) series = vec_fma(series, r, vec_splat(taylor[i]));
    vec power = (vec)(((uvec)shifted + 127) << 23);
    return vec_select(x < -64.f, vec_splat(0), series * power);
}

INLINE vec vec_sigmoid(vec x) {
    vec small = vec_exp(-vec_abs(x));
    return vec_select(x < 0.f, small, vec_splat(1)) / (1.f + small);
}

/* silu(x) and gelu_tanh(x) are both x times this sigmoid. */
#define GELU_LINEAR 1.59576912f /* 2 sqrt(2 / pi) */
#define GELU_CUBIC (0.044715f * GELU_LINEAR)
INLINE vec vec_gate_sigmoid(vec x, bool gelu) {
    return vec_sigmoid(gelu ? x * (GELU_LINEAR + GELU_CUBIC * x * x) : x);
}

/* Into the first-level cache if it is needed soon, and else the second. Any address will do. */
INLINE void prefetch_line(uintptr_t address, bool soon) {
    if (soon) __builtin_prefetch((void *)address, 0, 3);
    if (!soon) __builtin_prefetch((void *)address, 0, 2);
}
