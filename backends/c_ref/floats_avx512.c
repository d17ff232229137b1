#include "../native/simd/avx512.h"

#include "float_kernels.h"

const FloatKernels floats_avx512 = FLOAT_KERNELS;
