/* AVX-VNNI: VNNI's dot product on AVX2's registers, for CPUs without AVX-512. */
#include "../native/simd/avx2.h"

INLINE uvec dot_bytes(uvec sums, uvec weights, uvec input) {
    return (uvec)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)input);
}

INLINE uvec shuffle_bytes(__m128i table, uvec indices) {
    return (uvec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), (__m256i)indices);
}

#include "vnni.h"

const FormatKernels int8_avx_vnni[N_WEIGHT_FORMATS] = INT8_KERNELS;
