/* The arithmetic that is compiled once for each instruction set. Kernels allocate nothing, and
 * a result never depends on what else is computed in the same call. */
#pragma once
#include "api.h"

/* out (tokens, n_panels * PANEL) = x (tokens, depth) times the transposed panels. */
typedef struct {
    float *out;
    const float *x;
    const char *panels;
    NumberType type; /* of the panels */
    int tokens, n_panels, depth;
    size_t out_stride, x_stride;      /* floats from one token to the next */
    size_t panel_bytes, column_bytes; /* from one panel to the next, and one column to the next */
    bool resume;                      /* continue the sums that are in out */
    ptrdiff_t ahead;                  /* prefetch the panels that lie this many bytes further on */
} Product;

/* Softmax weights before their division: weights[i] = exp(score[i] - max), which add to sum. */
typedef struct {
    float max, sum;
} Softmax;

/* Vectors are padded to whole panels. */
typedef struct {
    void (*product)(const Product *product);
    void (*unpack_row)(float *out, const char *panel, int row, NumberType type, int columns);
    void (*rmsnorm)(float *out, const float *x, const float *gains, int n, float epsilon);
    /* Turn the adjacent pairs of one head, and scale them. Needs no padding. */
    void (*rope)(float *head, const float *cos, const float *sin, int head_dim, float scale);
    /* Turn the first `visible` scores into weights, and the rest of the n into zeros. */
    Softmax (*softmax)(float *scores, int visible, int n);
    /* y = a y + b x */
    void (*blend)(float *y, float a, const float *x, float b, int n);
    /* out (n) = silu(gate) up, from alternating panels of gate and up (2 n). */
    void (*swiglu)(float *out, const float *gate_up, int n);
} FloatKernels;

typedef struct {
    const char *name;
    bool (*supported)(void);
    const FloatKernels *floats;
} KernelSet;

extern const KernelSet kernel_sets[];
