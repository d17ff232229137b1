/* What Python calls for each token, and how it tunes and times that. cffi reads this file too. */
#pragma once
#include "api.h"

typedef enum {
    EMBEDDING,
    QKV_PROJECTION,
    ATTENTION,
    CONVOLUTION,
    DELTA_RULE,
    OUTPUT_PROJECTION,
    GATE_UP_PROJECTION,
    DOWN_PROJECTION,
    ROUTER,
    EXPERTS,
    CLASSIFIER,
    SAMPLING,
    N_OPERATIONS
} Operation;

/* One call of `parallel`. */
typedef struct {
    int threads, items;
    double serial_seconds; /* on the calling thread, since the loop before or the start of a call */
} LoopRecord;

/* Where the time of some passes went. Loops that do not fit in the buffers are only summed. */
typedef struct {
    double seconds[N_OPERATIONS], bytes[N_OPERATIONS], flops[N_OPERATIONS];
    double barrier_seconds; /* the mean thread's idle time in loops; it is not in `seconds` */
    /* If these are set, one thread runs every item, so that it can stand in for any number. */
    LoopRecord *loops;
    double *item_seconds; /* of each loop's items in turn */
    int n_loops, max_loops, n_items, max_items;
    double
        worker_delay; /* the least seconds for an item on any thread but the caller: a slow core */
    Operation operation; /* the current one */
    double last_end;
} Trace;

/* A pass of up to so many rows is bound by memory, and reads the weights as streams. */
#define FEW_TOKENS 6

/* No setting changes a bit of any result. */
typedef struct {
    int threads;        /* at most the runtime's */
    int streams;        /* runs of adjacent panels that are read at once, 1 to 4 */
    int prefetch_bytes; /* how far ahead in each stream */
    Trace *trace;       /* NULL unless profiling */
} Settings;

/* `forward` with these settings. Returns its seconds, or -1 if memory or threads ran out. */
double run_pass(Runtime *runtime, const Settings *settings, const Model *model, const Row *rows,
                int n_rows, float *logits);

typedef struct {
    double temperature; /* 0 is greedy */
    double top_p;       /* off unless it lies between 0 and 1 */
} Sampling;

enum { NO_TOKEN = -1, NO_MEMORY = -2 };

/* The token that `uniform` draws from n logits. NO_TOKEN if one is NaN or the largest infinite. */
int sample_token(Runtime *runtime, const float *logits, int n, const Sampling *sampling,
                 double uniform, Trace *trace);

typedef struct {
    Row row; /* the first token to feed */
    Sampling sampling;
    int max_steps, n_stop_ids, n_tokens;
    const double *uniforms; /* (max_steps) */
    const int *stop_ids;
    float *logits; /* scratch, (vocab_size) */
    int *tokens;   /* the result, (max_steps), of which n_tokens are written */
} Decoding;

/* Feed a token, draw the next, and repeat until a stop token or NO_TOKEN. Returns as run_pass. */
double decode(Runtime *runtime, const Settings *settings, const Model *model, Decoding *decoding);
