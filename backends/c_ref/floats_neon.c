#include "../native/simd/neon.h"

#include "float_kernels.h"

const FloatKernels floats_neon = FLOAT_KERNELS;
