/* A linear layer over all tokens, with an RMSNorm before it and an epilogue after it fused in. */
#pragma once
#include "runtime.h"

typedef enum {
    STORE,  /* out = W x */
    ADD,    /* out += scale W x */
    SWIGLU, /* out = silu(gate x) (up x) */
    GEGLU,  /* out = gelu_tanh(gate x) (up x) */
} Epilogue;

typedef struct {
    Operation operation;
    const Matrix *matrix;
    int tokens;
    const float *x;    /* (tokens, padded columns) */
    const float *norm; /* if set, x is first normalised, with these gains */
    float norm_eps;
    Epilogue epilogue;
    float scale;
    float *out;       /* (tokens, out_width) */
    size_t out_width; /* the padded number of outputs; with STORE it may be the exact number */
    void *prepared;   /* scratch of linear_input_bytes for each token */
} Linear;

size_t linear_input_bytes(const Runtime *runtime, const Matrix *matrix);
size_t linear_thread_bytes(const Shape *shape);
void linear(const Runtime *runtime, Linear linear);
