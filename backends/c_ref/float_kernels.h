/* The float kernels, for the instruction set whose header was included first. */
#pragma once
#include "ceilings.h"
#include "panels.h"
#include "product.h"
#include "rowwise.h"
#include "training/kernels.h"

#define FLOAT_FORMAT(its_product)                                                                  \
    {.product = its_product, .pack_panel = pack_panel, .widen_panel = widen_panel}

#define FLOAT_KERNELS                                                                              \
    {                                                                                              \
        .formats[W_F32] = FLOAT_FORMAT(product_f32),                                               \
        .formats[W_F16] = FLOAT_FORMAT(product_f16),                                               \
        .formats[W_BF16] = FLOAT_FORMAT(product_bf16),                                             \
        .rmsnorm = rmsnorm,                                                                        \
        .rope = rope,                                                                              \
        .softmax = softmax,                                                                        \
        .blend = blend,                                                                            \
        .gate = apply_gate,                                                                        \
        .narrow = narrow,                                                                          \
        .read_floats = read_floats,                                                                \
        .multiply_add = multiply_add,                                                              \
        .training = TRAINING_KERNELS,                                                              \
    }
