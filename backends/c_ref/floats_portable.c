#include "../native/simd/portable.h"

#include "float_kernels.h"

const FloatKernels floats_portable = FLOAT_KERNELS;
