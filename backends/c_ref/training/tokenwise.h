/* The steps that treat each token alone, shared among the threads by panels. */
#pragma once
#include "../../native/runtime.h"

typedef struct {
    const float *gains;
    float *gradient; /* NULL if they are frozen */
    int width;
    float epsilon;
} Norm;

void normalize(const Runtime *runtime, Norm norm, int panels, const float *x, float *y);

/* dx += the gradient through the norm. `partials` is scratch, (panels, padded width). */
void normalize_backward(const Runtime *runtime, Norm norm, int panels, const float *x,
                        const float *dy, float *dx, float *partials);

/* hidden = activation(gate) up. Backward, gate and up are replaced by their gradients. */
void apply_gate(const Runtime *runtime, const Shape *shape, int panels, float *gate, float *up,
                float *hidden);
void apply_gate_backward(const Runtime *runtime, const Shape *shape, int panels, float *gate,
                         float *up, float *d_hidden);

/* y = base + factor x. base may be NULL for zero, and y may be either. */
void add_scaled(const Runtime *runtime, int panels, int width, const float *base, float factor,
                const float *x, float *y);

/* y += bias for each token. Backward, its gradient gains the sum of dy. */
void add_bias(Parameter bias, int panels, int width, float *y);
void add_bias_backward(Parameter bias, int panels, int width, const float *dy);

/* Each token's cross-entropy goes to `losses`, and its logits become `weight` times its gradient.
 * Both are zero where the target is negative. */
void cross_entropy(const Runtime *runtime, int panels, int vocab_size, float *logits,
                   const int32_t *targets, float weight, float *losses);
