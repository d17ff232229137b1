/* The optimizer's kernels, and the table of all that training uses, for any instruction set.
 * ../../native/training.h says what each does. */
#pragma once
#include "lanewise.h"
#include "matmul.h"
#include "packing.h"

static float sum_of_squares(const float *x, int n) {
    enum { STREAMS = 4 }; /* memory serves several faster than one */
    vec sums[STREAMS] = {{0}};
    int length = n / (STREAMS * LANES) * LANES;
    for (int i = 0; i < length; i += LANES)
        UNROLLED (s, STREAMS) {
            vec values = vec_load(x + s * length + i);
            sums[s] = vec_fma(values, values, sums[s]);
        }
    for (int i = STREAMS * length; i < n; i += LANES) sums[0] += vec_load(x + i) * vec_load(x + i);
    return vec_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

/* A moment that is no longer fed would decay into subnormals, which are slow, and stay there. */
INLINE vec flushed(vec x) { return vec_select(vec_abs(x) < 1e-35f, vec_all(0), x); }

static void adam(float *weights, float *gradient, float *first, float *second, int n,
                 AdamStep step) {
    for (int i = 0; i < n; i += LANES) {
        vec g = vec_load(gradient + i) * step.gradient_scale;
        vec m = flushed(step.beta1 * vec_load(first + i) + (1 - step.beta1) * g);
        vec v = flushed(step.beta2 * vec_load(second + i) + (1 - step.beta2) * g * g);
        vec root = vec_sqrt(v * step.second_scale);
        vec_store(weights + i,
                  vec_load(weights + i) * step.keep - step.rate * m / (root + step.epsilon));
        vec_store(first + i, m);
        vec_store(second + i, v);
        vec_store(gradient + i, vec_all(0));
    }
}

#define TRAINING_KERNELS                                                                           \
    {                                                                                              \
        .matrices = MATRIX_KERNELS,                                                                \
        .rmsnorm = rmsnorm_forward,                                                                \
        .rmsnorm_backward = rmsnorm_backward,                                                      \
        .rope = turn_pairs,                                                                        \
        .hide_future = hide_future,                                                                \
        .exponentiate = exponentiate,                                                              \
        .scale = scale_lanes,                                                                      \
        .softmax_backward = softmax_backward,                                                      \
        .gate_forward = gate_forward,                                                              \
        .gate_backward = gate_backward,                                                            \
        .sum_of_squares = sum_of_squares,                                                          \
        .adam = adam,                                                                              \
    }
