#include "../native/simd/avx2.h"

#include "float_kernels.h"

const FloatKernels floats_avx2 = FLOAT_KERNELS;
