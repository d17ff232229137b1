/* The steps that treat each token alone, shared among the threads by blocks of tokens.
 * Activations are (tokens, padded width). */
#pragma once
#include "../../native/runtime.h"

enum { TOKEN_BLOCK = 16 };

typedef struct {
    const float *gains;
    float *gradient;
    int width;
    float epsilon;
} Norm;

void normalize(const Runtime *runtime, Norm norm, int tokens, const float *x, float *y);

/* dx += the gradient through the norm. `partials` is scratch: a row for each block of tokens. */
void normalize_backward(const Runtime *runtime, Norm norm, int tokens, const float *x,
                        const float *dy, float *dx, float *partials);

/* hidden = silu(gate) up. Backward, gate and up are replaced by their gradients. */
void apply_gate(const Runtime *runtime, int tokens, int width, float *gate, float *up,
                float *hidden);
void apply_gate_backward(const Runtime *runtime, int tokens, int width, float *gate, float *up,
                         float *d_hidden);

/* Each token's cross-entropy goes to `losses`, and its logits become `weight` times its gradient.
 */
void cross_entropy(const Runtime *runtime, int tokens, int vocab_size, float *logits,
                   const int32_t *targets, float weight, float *losses);
