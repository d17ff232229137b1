/* y = W x for many tokens, and its two gradients. Activations are (tokens, padded width), with
 * zeros in the padding. No sum depends on the number of threads. */
#pragma once
#include "../../native/runtime.h"

typedef struct {
    const Runtime *runtime;
    const MatrixKernels *kernels;
    void *scratch;        /* of projection_shared_bytes */
    const float *weights; /* (outputs, inputs) */
    float *gradient;      /* the same shape */
    int outputs, inputs;
} Projection;

size_t projection_thread_bytes(void);
size_t projection_shared_bytes(int inputs);

/* y = base + W x. base may be y, or NULL for zero. */
void project(Projection w, int tokens, const float *x, const float *base, float *y);

/* gradient += dy x over the tokens, and dx = transposed(W) dy, or += if `adding`. dx may be x. */
void project_backward(Projection w, int tokens, const float *x, const float *dy, float *dx,
                      bool adding);

/* out (tokens, panels) = x (tokens, depth) times contiguous panels, (panels, depth, PANEL). */
static inline Product packed_product(float *out, size_t out_stride, const float *x, size_t x_stride,
                                     int tokens, const float *panels, int n_panels, int depth) {
    return (Product){
        .out = out,
        .x = x,
        .panels = (const char *)panels,
        .tokens = tokens,
        .n_panels = n_panels,
        .depth = depth,
        .out_stride = out_stride,
        .x_stride = x_stride,
        .panel_bytes = depth * PANEL * sizeof(float),
        .column_bytes = PANEL * sizeof(float),
    };
}
