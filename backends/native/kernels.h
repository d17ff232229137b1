/* The arithmetic that is compiled once for each instruction set. Kernels allocate nothing, and
 * a result never depends on what else is computed in the same call. */
#pragma once
#include "api.h"
#include "training.h"

/* out (tokens, n_panels * PANEL) = x (tokens, depth) times the transposed panels.
 * For int8, a whole group counts as one column, and x comes from `quantize`. */
typedef struct {
    float *out;
    const void *x;
    const char *panels;
    NumberType type; /* as in Matrix */
    int group;
    int tokens, n_panels, depth;
    size_t out_stride, x_stride;      /* 32-bit words from one token to the next */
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
    void (*unpack_row)(float *out, const Matrix *matrix, int row);
    void (*rmsnorm)(float *out, const float *x, const float *gains, int n, float epsilon);
    /* Turn the adjacent pairs of one head, and scale them. Needs no padding. */
    void (*rope)(float *head, const float *cos, const float *sin, int head_dim, float scale);
    /* Turn the first `visible` scores into weights, and the rest of the n into zeros. */
    Softmax (*softmax)(float *scores, int visible, int n);
    /* y = a y + b x */
    void (*blend)(float *y, float a, const float *x, float b, int n);
    /* out (n) = silu(gate) up, from alternating panels of gate and up (2 n). */
    void (*swiglu)(float *out, const float *gate_up, int n);
    /* Round to float16, `stride` apart, holding values beyond its range at its ends. Needs no
     * padding. */
    void (*narrow)(uint16_t *out, int stride, const float *x, int n);
    /* For measuring the machine: add up n floats, prefetching if ahead is not 0; do n
     * multiply-adds. */
    float (*read_floats)(const float *from, size_t n, int ahead);
    float (*multiply_add)(size_t n);
    TrainingKernels training;
} FloatKernels;

/* Weights and quantised inputs are encoded to suit each set's dot product, so only the set that
 * wrote them can read them. */
typedef struct {
    void (*product)(const Product *product);
    void (*unpack_row)(float *out, const Matrix *matrix, int row);
    void (*pack_row)(const Matrix *matrix, int row, const int8_t *values, const char *scales);
    void (*quantize_row)(const Matrix *matrix, int row, const float *values);
    /* Turn an input of the matrix into group_words(group) words for each group. */
    void (*quantize)(uint32_t *out, const Matrix *matrix, const float *x);
    int (*group_words)(int group);
} Int8Kernels;

typedef struct {
    const char *name;
    bool (*supported)(void);
    const FloatKernels *floats;
    const Int8Kernels *int8;
    const MatrixKernels *bf16; /* for training; may be NULL */
} KernelSet;

extern const KernelSet kernel_sets[];
