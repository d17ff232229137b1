/* What follows from a model's layers: each one's share of the cache, and the widest activations. */
#include "forward.h"
#include "kv_cache.h"

static size_t span_bytes(const Layer *layer) {
    switch (layer->mixer) {
    case ATTENTION_MIXER: return layer->shape.n_kv_heads * block_bytes(&layer->shape);
    case CONV_MIXER: return SPAN * padded(layer->shape.dim) * sizeof(float);
    default: return 0;
    }
}

static size_t hidden_width(const Model *model, const Layer *layer) {
    if (layer->experts) return model->routing.used * padded(layer->experts->down.columns);
    return padded(layer->ffn.down.columns);
}

void lay_out(Model *model) {
    size_t offset = 0;
    model->hidden_width = padded(model->ple_dim);
    for (int index = 0; index < model->shape.n_layers; index++) {
        Layer *layer = &model->layers[index];
        layer->cache_offset = offset;
        if (layer->kv_layers_back)
            layer->cache_offset = layer[-layer->kv_layers_back].cache_offset;
        else
            offset += span_bytes(layer), model->last_cached_layer = index;
        if (layer->mixer == DELTA_MIXER) layer->delta_index = model->n_delta_layers++;

        for (int i = 0; i < layer->n_qkv; i++) layer->qkv_width += layer->qkv[i].n_panels * PANEL;
        model->qkv_width = max_int(model->qkv_width, layer->qkv_width);
        model->mixed_width = max_int(model->mixed_width, mixed_width(layer));
        model->hidden_width = max_int(model->hidden_width, hidden_width(model, layer));
        model->shape.head_dim = max_int(model->shape.head_dim, layer->shape.head_dim);
    }
    for (int index = 0; index < model->shape.n_layers; index++)
        model->layers[index].span_bytes = offset;
}

size_t cache_bytes(size_t span_bytes, int positions) {
    return ceil_div(positions, SPAN) * span_bytes;
}
