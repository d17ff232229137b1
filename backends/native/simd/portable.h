/* Any CPU: the compiler maps four lanes to whatever it has. */
#pragma once
#define LANES 4
#define ACCUMULATORS 12 /* vectors that a tile may keep in registers */
#include "vec.h"

INLINE vec vec_fma(vec a, vec b, vec c) { return a * b + c; }
INLINE vec vec_max(vec a, vec b) { return vec_select(a > b, a, b); }

INLINE uvec load_halves(const void *from) {
    halves bits;
    memcpy(&bits, from, sizeof bits);
    return __builtin_convertvector(bits, uvec);
}

INLINE vec vec_zip(vec a, vec b, bool upper) {
    return upper ? (vec){a[2], b[2], a[3], b[3]} : (vec){a[0], b[0], a[1], b[1]};
}
INLINE vec vec_load_bf16(const void *from) { return (vec)(load_halves(from) << 16); }

/* Finite values only. Multiplying moves the exponent's bias from 15 to 127, subnormals included. */
INLINE vec vec_load_f16(const void *from) {
    uvec bits = load_halves(from);
    return (vec)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

INLINE halves vec_to_f16(vec x) {
    uvec bits = (uvec)(vec_abs(x) * 0x1p-112f), sign = (uvec)x >> 16 & 0x8000;
    return __builtin_convertvector(sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13, halves);
}
