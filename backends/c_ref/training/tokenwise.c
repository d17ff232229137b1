#include "tokenwise.h"

#include <math.h>
#include <string.h>

#include "../../native/sizes.h"

typedef struct Job Job;
struct Job {
    const Runtime *runtime;
    void (*step)(const Job *job, int token, size_t at); /* at: where the token's rows start */
    int tokens, width;
    union {
        struct {
            Norm norm;
            const float *x, *dy;
            float *out, *partials;
        };
        struct {
            float *gate, *up, *hidden;
        };
        struct {
            float *logits, *losses;
            const int32_t *targets;
            float weight;
        };
    };
};

static void run_block(const void *argument, int block, int thread) {
    (void)thread;
    const Job *job = argument;
    for (int token = block * TOKEN_BLOCK; token < smaller((block + 1) * TOKEN_BLOCK, job->tokens);
         token++)
        job->step(job, token, token * padded(job->width));
}

static void run(Job job) {
    parallel(job.runtime, run_block, &job, divide_up(job.tokens, TOKEN_BLOCK),
             8.0 * job.tokens * job.width);
}

static void normalize_token(const Job *job, int token, size_t at) {
    (void)token;
    job->runtime->floats->rmsnorm(job->out + at, job->x + at, job->norm.gains, job->width,
                                  job->norm.epsilon);
}

void normalize(const Runtime *runtime, Norm norm, int tokens, const float *x, float *y) {
    run((Job){runtime, normalize_token, tokens, norm.width, .norm = norm, .x = x, .out = y});
}

static void normalize_token_backward(const Job *job, int token, size_t at) {
    float *partial = job->partials + token / TOKEN_BLOCK * padded(job->width);
    if (token % TOKEN_BLOCK == 0) memset(partial, 0, padded(job->width) * sizeof(float));
    job->runtime->training->rmsnorm_backward(job->out + at, partial, job->dy + at, job->x + at,
                                             job->norm.gains, job->width, job->norm.epsilon);
}

void normalize_backward(const Runtime *runtime, Norm norm, int tokens, const float *x,
                        const float *dy, float *dx, float *partials) {
    run((Job){runtime, normalize_token_backward, tokens, norm.width, .norm = norm, .x = x, .dy = dy,
              .out = dx, .partials = partials});
    for (int block = 0; block < divide_up(tokens, TOKEN_BLOCK); block++)
        runtime->training->add(norm.gradient, partials + block * padded(norm.width), norm.width);
}

static void gate_token(const Job *job, int token, size_t at) {
    (void)token;
    job->runtime->training->gate_forward(job->hidden + at, job->gate + at, job->up + at,
                                         padded(job->width));
}

void apply_gate(const Runtime *runtime, int tokens, int width, float *gate, float *up,
                float *hidden) {
    run((Job){runtime, gate_token, tokens, width, .gate = gate, .up = up, .hidden = hidden});
}

static void gate_token_backward(const Job *job, int token, size_t at) {
    (void)token;
    job->runtime->training->gate_backward(job->gate + at, job->up + at, job->hidden + at,
                                          padded(job->width));
}

void apply_gate_backward(const Runtime *runtime, int tokens, int width, float *gate, float *up,
                         float *d_hidden) {
    run((Job){runtime, gate_token_backward, tokens, width, .gate = gate, .up = up,
              .hidden = d_hidden});
}

static void score_token(const Job *job, int token, size_t at) {
    float *logits = job->logits + at, right = logits[job->targets[token]];
    Softmax softmax = job->runtime->floats->softmax(logits, job->width, padded(job->width));
    job->losses[token] = logf(softmax.sum) + (softmax.max - right);
    job->runtime->floats->blend(logits, 0, logits, job->weight / softmax.sum, job->width);
    logits[job->targets[token]] -= job->weight;
}

void cross_entropy(const Runtime *runtime, int tokens, int vocab_size, float *logits,
                   const int32_t *targets, float weight, float *losses) {
    run((Job){runtime, score_token, tokens, vocab_size, .logits = logits, .losses = losses,
              .targets = targets, .weight = weight});
}
