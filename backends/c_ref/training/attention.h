/* Causal attention over whole sequences, and its gradient. The backward pass computes the softmax
 * weights again, a block of queries at a time, so memory grows with time and not with its square.
 */
#pragma once
#include "../../native/runtime.h"

/* Each is (sequences * panels, width, PANEL). */
typedef struct {
    float *q, *k, *v, *out;
} Heads;

typedef struct {
    const Runtime *runtime;
    const TrainingModel *model;
    const TrainingLayer *layer;
    int sequences, panels; /* panels: of each sequence */
    Heads values;          /* the forward pass applies RoPE to q and k in place, and writes out */
    Heads gradients;       /* the backward pass reads out, and writes q, k and v as before RoPE */
} SelfAttention;

size_t self_attention_thread_bytes(const Shape *shape, int panels);
void self_attend(const SelfAttention *attention);
void self_attend_backward(const SelfAttention *attention);
