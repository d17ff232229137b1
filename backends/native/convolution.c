/* The gated short convolution, C * conv(B * x). Its inputs B * x are cached for every position, as
 * keys are, so a sequence can be cut back to any length. */
#include <string.h>

#include "forward.h"
#include "kv_cache.h"

enum { BLOCK_CHANNELS = 256 };

/* A layer's part of a span is blocks of channels, each (SPAN, channels). */
static float *cached_input(const Layer *layer, char *cache, int position, int first, int channels) {
    float *span = (float *)layer_cache(layer, cache, position / SPAN);
    return span + first * SPAN + position % SPAN * channels;
}

/* An item takes a block of channels through the rows in order, so a tree needs nothing more. */
static void convolve_block(const void *argument, int item, int thread) {
    (void)thread;
    const Pass *p = argument;
    const Layer *layer = p->layer;
    const FloatKernels *floats = p->runtime->floats;
    int dim = layer->shape.dim, width = padded(dim), first = item * BLOCK_CHANNELS;
    int channels = min_int(BLOCK_CHANNELS, width - first), taps = p->model->conv_taps;
    int used = min_int(channels, dim - first); /* The others are padding, and stay zero. */
    for (int i = 0; i < p->n; i++) {
        const Row *row = &p->rows[i];
        const float *b = p->qkv + i * layer->qkv_width + first, *c = b + dim, *x = c + dim;
        float *latest = cached_input(layer, row->cache, row->position, first, channels);
        for (int k = 0; k < used; k++) latest[k] = b[k] * x[k];

        const float *inputs[MAX_CONV_TAPS];
        for (int tap = 0, at = row->position + 1 - taps; tap < taps; tap++, at++)
            inputs[tap] = at < 0 ? NULL : cached_input(layer, row->cache, at, first, channels);
        float *out = p->mixed + i * width + first;
        floats->convolve(out, inputs, layer->conv + first, width, taps, channels);
        for (int k = 0; k < used; k++) out[k] *= c[k];
    }
}

void short_convolution(const Pass *p) {
    int dim = p->layer->shape.dim;
    double work = (double)p->n * dim * p->model->conv_taps;
    trace_operation(p->runtime->settings.trace, CONVOLUTION, 0, 2 * work);
    parallel(p->runtime, convolve_block, p, ceil_div(dim, BLOCK_CHANNELS), 8 * work);
}
