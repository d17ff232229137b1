/* The steps that treat each token alone, shared among the threads by panels. */
#pragma once
#include "../../native/runtime.h"

typedef struct {
    const float *gains;
    float *gradient;
    int width;
    float epsilon;
} Norm;

void normalize(const Runtime *runtime, Norm norm, int panels, const float *x, float *y);

/* dx += the gradient through the norm. `partials` is scratch, (panels, padded width). */
void normalize_backward(const Runtime *runtime, Norm norm, int panels, const float *x,
                        const float *dy, float *dx, float *partials);

/* hidden = silu(gate) up. Backward, gate and up are replaced by their gradients. */
void apply_gate(const Runtime *runtime, int panels, int width, float *gate, float *up,
                float *hidden);
void apply_gate_backward(const Runtime *runtime, int panels, int width, float *gate, float *up,
                         float *d_hidden);

/* Each token's cross-entropy goes to `losses`, and its logits become `weight` times its gradient.
 * Both are zero where the target is negative. */
void cross_entropy(const Runtime *runtime, int panels, int vocab_size, float *logits,
                   const int32_t *targets, float weight, float *losses);
