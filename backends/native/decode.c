/* The calls that Python makes for each token: a pass, a draw, or several of both in turn. */
#include "forward.h"

double run_pass(Runtime *runtime, const Settings *settings, const Model *model, const Row *rows,
                int n_rows, float *logits) {
    Settings between_passes = runtime->settings;
    runtime->settings = *settings;
    double start = monotonic_seconds();
    if (settings->trace) settings->trace->last_end = start;
    bool done = forward(runtime, model, rows, n_rows, logits);
    runtime->settings = between_passes;
    return done ? monotonic_seconds() - start : -1;
}

int sample_token(Runtime *runtime, const float *logits, int n, const Sampling *sampling,
                 double uniform, Trace *trace) {
    if (!thread_scratch_reserve(runtime, sampling_bytes(n))) return NO_MEMORY;
    double start = trace ? monotonic_seconds() : 0;
    int token = runtime->floats->sample(logits, n, *sampling, uniform, thread_scratch(runtime, 0));
    if (trace) trace->seconds[SAMPLING] += monotonic_seconds() - start;
    return token;
}

static bool is_stop(const Decoding *decoding, int token) {
    for (int i = 0; i < decoding->n_stop_ids; i++)
        if (decoding->stop_ids[i] == token) return true;
    return false;
}

double decode(Runtime *runtime, const Settings *settings, const Model *model, Decoding *decoding) {
    Row row = decoding->row;
    double seconds = 0;
    for (int step = 0; step < decoding->max_steps; step++, row.position++) {
        double pass = run_pass(runtime, settings, model, &row, 1, decoding->logits);
        if (pass < 0) return pass;
        seconds += pass;
        row.token = sample_token(runtime, decoding->logits, model->shape.vocab_size,
                                 &decoding->sampling, decoding->uniforms[step], settings->trace);
        if (row.token == NO_MEMORY) return -1;
        decoding->tokens[decoding->n_tokens++] = row.token;
        if (row.token == NO_TOKEN || is_stop(decoding, row.token)) break;
    }
    return seconds;
}
