/* A decoder's forward pass, and the steps of a layer that have files of their own. */
#pragma once
#include "attention.h"
#include "linear.h"

/* Write the rows' keys and values to their KV caches, any hidden states, and the wanted logits,
 * (wanted, vocab_size). False if memory or threads ran out. */
bool forward(Runtime *runtime, const Model *model, const Row *rows, int n_rows, float *logits);

/* One of the experts that a token uses. */
typedef struct {
    int expert, slot; /* Slots are sorted by expert, so that each one's tokens are adjacent. */
    float weight;
} Choice;

/* The activations of a pass, and how far it has come. */
typedef struct {
    const Runtime *runtime;
    const Model *model;
    const Layer *layer;
    Row *rows;
    int n;            /* of the rows that are still computed */
    float *x;         /* (n, padded dim): the residual stream */
    float *qkv;       /* (n, qkv_width): the layer's input projections */
    float *mixed;     /* (n, mixed_width): the mixer's output, such as the heads side by side */
    float *hidden;    /* (n, padded hidden_dim), with a row for each slot if the layer is routed */
    float *block_out; /* (n, padded dim): a block's output, if it is not added at once */
    float *ple;       /* (n, padded n_layers * ple_dim): the projection of the embedding */
    void *prepared;   /* the input of the current matrix, in the form that it needs */
    size_t input_bytes; /* of `prepared`, for each row or slot */
    Tile *tiles;        /* (n) */
    float *partials;    /* for attention */
    Adapters adapters;
    float *router_logits; /* (n, padded experts) */
    Choice *choices;      /* (n, used experts), in the order of the experts */
    int *slot_rows;       /* (slots) */
    float *expert_out;    /* (slots, padded dim) */
} Pass;

static inline size_t mixed_width(const Layer *layer) { return padded(layer->wo.columns); }

/* These two compute `mixed` from `qkv`, and update the sequences' caches or states. */
void short_convolution(const Pass *pass);
void gated_delta_rule(const Pass *pass);
size_t delta_thread_bytes(const Model *model);

/* block_out = the weighted sum of the chosen experts' outputs for norm(x) */
void mixture_of_experts(const Pass *pass);
