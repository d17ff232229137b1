/* 64-bit ARM: 32 registers of 4 floats. */
#pragma once
#include <arm_neon.h>

#define LANES 4
#define ACCUMULATORS 20
#include "vec.h"

INLINE vec vec_fma(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec vec_max(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE vec vec_zip(vec a, vec b, bool upper) { return upper ? vzip2q_f32(a, b) : vzip1q_f32(a, b); }
INLINE vec vec_load_f16(const void *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
INLINE vec vec_load_bf16(const void *from) { return (vec)vshll_n_u16(vld1_u16(from), 16); }
INLINE halves vec_to_f16(vec x) { return (halves)vcvt_f16_f32(x); }
