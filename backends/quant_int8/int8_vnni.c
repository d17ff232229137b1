/* AVX-512 VNNI. */
#include "../native/simd/avx512.h"

INLINE uvec dot_bytes(uvec sums, uvec weights, uvec input) {
    return (uvec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)input);
}

INLINE uvec shuffle_bytes(__m128i table, uvec indices) {
    return (uvec)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), (__m512i)indices);
}

#include "vnni.h"

const FormatKernels int8_vnni[N_WEIGHT_FORMATS] = INT8_KERNELS;
