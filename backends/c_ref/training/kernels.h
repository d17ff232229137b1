/* The vector kernels that only training needs, for any instruction set.
 * ../../native/kernels.h says what each does. */
#pragma once
#include "../rowwise.h"
#include "packing.h"

static void add(float *restrict y, const float *restrict x, int n) {
    for (int i = 0; i < n; i++) y[i] += x[i];
}

INLINE float dot(const float *a, const float *b, int n) {
    vec sums[PANEL_VECS] = {{0}};
    for (int i = 0; i < n; i += PANEL)
        UNROLLED (v, PANEL_VECS)
            sums[v] = vec_fma(vec_load(a + i + v * LANES), vec_load(b + i + v * LANES), sums[v]);
    UNROLLED (v, PANEL_VECS - 1) sums[0] += sums[v + 1];
    return vec_sum(sums[0]);
}

static float sum_of_squares(const float *x, int n) { return dot(x, x, n); }

static void rmsnorm_backward(float *dx, float *d_gains, const float *dy, const float *x,
                             const float *gains, int n, float epsilon) {
    float scale = 1 / sqrtf(dot(x, x, n) / n + epsilon);
    vec along = {0};
    for (int i = 0; i < n; i += LANES) {
        vec d_gain = vec_load(dy + i) * vec_load(x + i) * scale;
        vec_store(d_gains + i, vec_load(d_gains + i) + d_gain);
        along = vec_fma(d_gain, vec_load(gains + i), along);
    }
    float pull = vec_sum(along) * scale / n; /* lengthening x changes nothing */
    for (int i = 0; i < n; i += LANES) {
        vec d_normed = vec_load(dy + i) * vec_load(gains + i) - vec_load(x + i) * pull;
        vec_store(dx + i, vec_fma(d_normed, vec_all(scale), vec_load(dx + i)));
    }
}

static void softmax_backward(float *gradient, const float *weights, int n) {
    float mean = dot(gradient, weights, n);
    for (int i = 0; i < n; i += LANES)
        vec_store(gradient + i, (vec_load(gradient + i) - mean) * vec_load(weights + i));
}

static void gate_forward(float *hidden, const float *gate, const float *up, int n) {
    for (int i = 0; i < n; i += LANES) {
        vec g = vec_load(gate + i);
        vec_store(hidden + i, g * vec_sigmoid(g) * vec_load(up + i));
    }
}

static void gate_backward(float *gate, float *up, const float *d_hidden, int n) {
    for (int i = 0; i < n; i += LANES) {
        vec g = vec_load(gate + i), sigmoid = vec_sigmoid(g), d = vec_load(d_hidden + i) * sigmoid;
        vec_store(gate + i, d * vec_load(up + i) * (1.f + g * (1.f - sigmoid)));
        vec_store(up + i, d * g);
    }
}

/* A moment that is no longer fed would decay into subnormals, which are slow, and stay there. */
INLINE vec flushed(vec x) { return vec_select(vec_abs(x) < 1e-35f, vec_all(0), x); }

static void adam(float *weights, float *gradient, float *first, float *second, int n,
                 AdamStep step) {
    for (int i = 0; i < n; i += LANES) {
        vec g = vec_load(gradient + i) * step.gradient_scale;
        vec m = flushed(step.beta1 * vec_load(first + i) + (1 - step.beta1) * g);
        vec v = flushed(step.beta2 * vec_load(second + i) + (1 - step.beta2) * g * g), root;
        UNROLLED (lane, LANES) root[lane] = sqrtf(v[lane] * step.second_scale);
        vec_store(weights + i,
                  vec_load(weights + i) * step.keep - step.rate * m / (root + step.epsilon));
        vec_store(first + i, m);
        vec_store(second + i, v);
        vec_store(gradient + i, vec_all(0));
    }
}

#define TRAINING_KERNELS                                                                           \
    {{PER_WORD, product, pack_panels, pack_rows},                                                  \
     add,                                                                                          \
     sum_of_squares,                                                                               \
     rmsnorm_backward,                                                                             \
     softmax_backward,                                                                             \
     gate_forward,                                                                                 \
     gate_backward,                                                                                \
     adam}
