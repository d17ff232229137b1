/* The float kernels, for the instruction set whose header was included first. */
#pragma once
#include "ceilings.h"
#include "product.h"
#include "rowwise.h"
#include "training/kernels.h"

#define FLOAT_KERNELS                                                                              \
    {product, unpack_row, rmsnorm,     rope,         softmax,         blend,                       \
     swiglu,  narrow,     read_floats, multiply_add, TRAINING_KERNELS}
