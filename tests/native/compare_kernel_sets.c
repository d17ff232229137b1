/* Runs every kernel set that the CPU has against the portable one or the definition, without
 * Python, so that it can be cross-compiled and emulated. Weights are random. Prints a line for each
 * comparison. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../../backends/native/forward.h"

/* A remainder in every tile, and two spans of attention. */
enum {
    DIM = 72,
    HIDDEN = 172,
    HEADS = 6,
    KV_HEADS = 2,
    HEAD_DIM = 12,
    VOCAB = 67,
    LAYERS = 2,
    TOKENS = 140
};
enum { N_LOGITS = TOKENS * VOCAB, TRAINED_TOKENS = 37, TENSOR = 16384 };

typedef struct {
    const char *name;
    WeightFormat weights;
    NumberType cache;
    double tolerance; /* relative RMS; where values are rounded, a last bit can tip the rounding */
    bool hybrid;
} Format;

static const Format formats[] = {
    {.name = "float32", .weights = W_F32, .cache = FLOAT32, .tolerance = 1e-5},
    {.name = "float16", .weights = W_F16, .cache = FLOAT32, .tolerance = 1e-5},
    {.name = "bfloat16", .weights = W_BF16, .cache = FLOAT32, .tolerance = 1e-5},
    {.name = "float16 cache", .weights = W_F32, .cache = FLOAT16, .tolerance = 1e-3},
    {.name = "int8", .weights = W_INT8_OWN, .cache = FLOAT32, .tolerance = 2e-2},
    {.name = "hybrid", .weights = W_F32, .cache = FLOAT32, .tolerance = 1e-5, .hybrid = true},
};

static char arena[16 << 20] __attribute__((aligned(64)));
static size_t used;

static void *zeros(size_t bytes) {
    void *memory = arena + used;
    used += (bytes + 63) / 64 * 64;
    if (used > sizeof arena) abort();
    return memset(memory, 0, bytes);
}

static void start_again(void) { used = 0, srand(1); }
static float uniform(float reach) { return reach * (2.f * rand() / (float)RAND_MAX - 1); }

static float *random_floats(int n, float centre, float reach) {
    float *values = zeros(padded(n) * sizeof(float));
    for (int i = 0; i < n; i++) values[i] = centre + uniform(reach);
    return values;
}

static Matrix random_matrix(Runtime *runtime, Format format, int rows, int columns) {
    Matrix matrix = {.n_panels = ceil_div(rows, PANEL),
                     .columns = columns,
                     .format = format.weights,
                     .group = format.weights == W_INT8_OWN ? OWN_GROUP : 1};
    matrix.panels = zeros(matrix_bytes(&matrix));
    void *values = random_floats(rows * columns, 0, sqrtf(3.f / columns));
    if (format_layouts[format.weights].weight_bits ==
        16) { /* sizes from 1/16 to 1/8, of either sign */
        uint16_t *bits = values = zeros(2 * rows * columns);
        for (int i = 0; i < rows * columns; i++)
            bits[i] =
                format.weights == W_F16 ? 0x2c00 | (rand() & 0x83ff) : 0x3d80 | (rand() & 0x807f);
    }
    pack_matrix(runtime, &matrix, 0, 1, (SourceRows){.values = values, .n_rows = rows});
    return matrix;
}

static const float *rope_table(float (*function)(float)) {
    float *table = zeros(TOKENS * HEAD_DIM / 2 * sizeof(float));
    for (int i = 0; i < TOKENS * HEAD_DIM / 2; i++)
        table[i] = function(i / (HEAD_DIM / 2) * powf(0.2f, i % (HEAD_DIM / 2)));
    return table;
}

static Shape shape_with(NumberType cache) {
    return (Shape){.dim = DIM,
                   .hidden_dim = HIDDEN,
                   .n_layers = LAYERS,
                   .n_heads = HEADS,
                   .n_kv_heads = KV_HEADS,
                   .head_dim = HEAD_DIM,
                   .vocab_size = VOCAB,
                   .embedding_scale = 1,
                   .score_scale = 1 / sqrtf(HEAD_DIM),
                   .residual_scale = 1,
                   .logit_divisor = 1,
                   .norm_eps = 1e-5f,
                   .cache_type = cache};
}

static FeedForward random_ffn(Runtime *runtime, Format format) {
    FeedForward ffn = {.gate_up = random_matrix(runtime, format, 2 * padded(HIDDEN), DIM)};
    ffn.gate_up.paired = true;
    ffn.down = random_matrix(runtime, format, DIM, HIDDEN);
    return ffn;
}

/* The first layer becomes a convolution, and the second a delta rule with experts. */
static void make_hybrid(Runtime *runtime, Format format, Model *model) {
    enum { TAPS = 4, KEY_DIM = 32, VALUE_DIM = 48, DELTA_HEADS = 2, N_EXPERTS = 5 };
    enum { CHANNELS = DELTA_HEADS * (2 * KEY_DIM + VALUE_DIM), VALUES = DELTA_HEADS * VALUE_DIM };
    model->conv_taps = TAPS, model->logit_softcap = 3;
    model->delta = (DeltaShape){DELTA_HEADS, DELTA_HEADS, KEY_DIM, VALUE_DIM,
                                random_floats(2 * KEY_DIM, 1 / sqrtf(KEY_DIM), 0)};
    model->routing = (Routing){.count = N_EXPERTS, .used = 2, .scale = 1};
    Layer *conv = model->layers, *delta = conv + 1;
    conv->mixer = CONV_MIXER, delta->mixer = DELTA_MIXER;
    conv->conv = delta->conv = random_floats(TAPS * CHANNELS, 0, 1);
    conv->qkv[0] = random_matrix(runtime, format, 3 * DIM, DIM);
    delta->qkv[0] = random_matrix(runtime, format, CHANNELS + VALUES + 2 * PANEL, DIM);
    delta->wo = random_matrix(runtime, format, DIM, VALUES);
    delta->delta_rate = delta->delta_alpha_bias = random_floats(DELTA_HEADS, -0.5f, 0.4f);
    delta->delta_norm = random_floats(VALUE_DIM, 1, 0.5f);
    delta->router = random_matrix(runtime, format, N_EXPERTS, DIM);
    FeedForward *experts = zeros(N_EXPERTS * sizeof(FeedForward));
    for (int i = 0; i < N_EXPERTS; i++) experts[i] = random_ffn(runtime, format);
    delta->experts = experts;
}

static void run_model(int set, Format format, int threads, int chunk, float *logits) {
    start_again();
    Runtime *runtime = runtime_create(set, threads);
    Layer layers[LAYERS];
    for (Layer *layer = layers; layer < layers + LAYERS; layer++) {
        *layer = (Layer){.rope_cos = rope_table(cosf), .rope_sin = rope_table(sinf)};
        layer->shape = shape_with(format.cache), layer->rope_stride = HEAD_DIM / 2;
        layer->window = layer == layers ? TOKENS : TOKENS / 3;
        layer->attention_norm = layer->ffn_norm = random_floats(DIM, 1, 0.5f);
        layer->n_qkv = 1;
        layer->qkv[0] =
            random_matrix(runtime, format, padded(DIM) + 2 * padded(KV_HEADS * HEAD_DIM), DIM);
        layer->wo = random_matrix(runtime, format, DIM, DIM);
        layer->ffn = random_ffn(runtime, format);
    }
    Matrix embedding = random_matrix(runtime, format, VOCAB, DIM);
    Model model = {
        .shape = shape_with(format.cache),
        .embedding = embedding,
        .classifier = embedding,
        .layers = layers,
        .final_norm = random_floats(DIM, 1, 0.5f),
    };
    if (format.hybrid) make_hybrid(runtime, format, &model);
    lay_out(&model);
    char *cache = zeros(cache_bytes(layers->span_bytes, TOKENS));
    Row rows[TOKENS];
    for (int i = 0; i < TOKENS; i++)
        rows[i] =
            (Row){.cache = cache, .token = i * 7 % VOCAB, .position = i, .wants_logits = true};
    float *state = zeros(delta_state_bytes(&model)), *history = zeros(delta_history_bytes(&model));
    for (int i = 0; i < TOKENS; i += chunk) {
        rows[i].recurrence = &(Recurrence){state, state, i, history};
        if (!forward(runtime, &model, rows + i, min_int(chunk, TOKENS - i), logits + i * VOCAB))
            abort();
    }
    runtime_destroy(runtime);
}

/* Few heads, wide ones and three spans, so that many threads share spans and slices of them. */
enum { WIDE_HEADS = 8, WIDE_HEAD_DIM = 40, POSITIONS = 270, MANY_THREADS = 24 };
enum { N_ATTENDED = POSITIONS * WIDE_HEADS * WIDE_HEAD_DIM };

/* One layer's attention, in calls of 1 to `most_rows` rows in turn. */
static void run_attention(int set, NumberType cache_type, int window, int threads, int most_rows,
                          float *out) {
    start_again();
    Runtime *runtime = runtime_create(set, threads);
    Layer layer = {.shape = shape_with(cache_type), .window = window, .n_qkv = 1};
    layer.q_norm = layer.k_norm = random_floats(WIDE_HEAD_DIM, 1, 0.5f);
    Shape *shape = &layer.shape;
    shape->n_layers = 1, shape->n_heads = WIDE_HEADS, shape->head_dim = WIDE_HEAD_DIM;
    layer.qkv->n_panels = (q_width(shape) + 2 * kv_width(shape)) / PANEL;
    lay_out(&(Model){.shape = *shape, .layers = &layer});
    if (!thread_scratch_reserve(runtime, attention_thread_bytes(shape))) abort();
    char *cache = zeros(cache_bytes(layer.span_bytes, POSITIONS));
    float *qkv = random_floats(POSITIONS * layer.qkv_width, 0, 1);
    float *partials = zeros(attention_partial_bytes(runtime, shape, POSITIONS - 1));
    Row rows[POSITIONS];
    Tile tiles[POSITIONS];
    for (int i = 0; i < POSITIONS; i++) rows[i] = (Row){.cache = cache, .position = i};
    for (int i = 0, n = 1; i < POSITIONS; i += n, n = n % most_rows + 1)
        attend(&(Attention){.runtime = runtime,
                            .layer = &layer,
                            .rows = rows + i,
                            .n_rows = min_int(n, POSITIONS - i),
                            .qkv = qkv + i * layer.qkv_width,
                            .out = out + i * q_width(shape),
                            .tiles = tiles,
                            .partials = partials});
    runtime_destroy(runtime);
}

typedef struct {
    const char *name;
    WeightFormat format;
    int weights, bytes, scale_at; /* of a GGUF block */
} BlockType;

static const BlockType block_types[] = {
    {"Q4_0", W_Q4_0, 32, 18, 0},       {"Q4_1", W_Q4_1, 32, 20, 0},
    {"Q5_0", W_Q5_0, 32, 22, 0},       {"Q5_1", W_Q5_1, 32, 24, 0},
    {"Q4_K", W_Q4_K, 256, 144, 0},     {"Q5_K", W_Q5_K, 256, 176, 0},
    {"Q6_K", W_Q6_K, 256, 210, 208},   {"IQ4_NL", W_IQ4_NL, 32, 18, 0},
    {"IQ4_XS", W_IQ4_XS, 256, 136, 0},
};

enum { BLOCK_ROWS = 7 * PANEL, BLOCK_COLUMNS = 512, BLOCK_TOKENS = 39 };

/* Random blocks. If `extreme`, all the bits of a row's codes are alike, which gives the largest
 * sums. */
static Matrix random_blocks(Runtime *runtime, BlockType type, bool extreme) {
    size_t row_bytes = BLOCK_COLUMNS / type.weights * type.bytes;
    uint8_t *bytes = zeros(BLOCK_ROWS * row_bytes);
    for (size_t i = 0; i < BLOCK_ROWS * row_bytes; i++) {
        int at = i % type.bytes - type.scale_at; /* the high byte of d or m keeps it finite */
        bool is_scale = at == 1 || (at == 3 && format_layouts[type.format].offsets);
        bool is_sub_scale = type.format == W_Q6_K && at >= -16;
        if (is_scale)
            bytes[i] = 0x20 | (rand() & 0x83);
        else
            bytes[i] = extreme && !is_sub_scale ? i / row_bytes % 2 * 255 : (size_t)rand();
    }
    Matrix matrix = {.n_panels = BLOCK_ROWS / PANEL,
                     .columns = BLOCK_COLUMNS,
                     .format = type.format,
                     .group = type.weights};
    matrix.panels = zeros(matrix_bytes(&matrix));
    SourceRows rows = {.values = bytes, .n_rows = BLOCK_ROWS, .row_bytes = row_bytes};
    if (!pack_matrix(runtime, &matrix, 0, 1, rows)) abort();
    return matrix;
}

/* out (BLOCK_TOKENS, BLOCK_ROWS) = x times the matrix, in calls of at most so many tokens and
 * panels. */
static void multiply(const Runtime *runtime, const Matrix *matrix, const float *x, int tokens,
                     int panels, float *out) {
    const FormatKernels *kernels = &runtime->formats[matrix->format];
    size_t words = linear_input_bytes(runtime, matrix) / sizeof(uint32_t);
    uint32_t *inputs = zeros(BLOCK_TOKENS * words * sizeof(uint32_t));
    for (int t = 0; t < BLOCK_TOKENS; t++)
        kernels->input->quantize(inputs + t * words, matrix, x + t * BLOCK_COLUMNS);
    memset(out, 0xff, BLOCK_TOKENS * BLOCK_ROWS * sizeof(float));
    for (int t = 0; t < BLOCK_TOKENS; t += tokens)
        for (int panel = 0; panel < matrix->n_panels; panel += panels)
            kernels->matmul(&(Matmul){.out = out + t * BLOCK_ROWS + panel * PANEL,
                                      .x = inputs + t * words,
                                      .panels = panel_at(matrix, panel),
                                      .group = matrix->group,
                                      .tokens = min_int(tokens, BLOCK_TOKENS - t),
                                      .n_panels = min_int(panels, matrix->n_panels - panel),
                                      .depth = matrix_depth(matrix),
                                      .out_stride = BLOCK_ROWS,
                                      .x_stride = words,
                                      .panel_bytes = panel_bytes(matrix),
                                      .column_bytes = group_bytes(matrix)});
}

/* The same product by its definition, from the dequantised weights. */
static void multiply_floats(const Runtime *runtime, const Matrix *matrix, const float *x,
                            float *out) {
    float *weights = zeros(BLOCK_COLUMNS * PANEL * sizeof(float));
    for (int row = 0; row < BLOCK_ROWS; row++) {
        if (row % PANEL == 0)
            runtime->formats[matrix->format].dequantize_panel(weights, matrix, row / PANEL);
        for (int t = 0; t < BLOCK_TOKENS; t++) {
            double sum = 0;
            for (int i = 0; i < BLOCK_COLUMNS; i++)
                sum += (double)weights[i * PANEL + row % PANEL] * x[t * BLOCK_COLUMNS + i];
            out[t * BLOCK_ROWS + row] = sum;
        }
    }
}

/* Each group's inputs are whole multiples of its scale, so quantising them loses nothing. If
 * `extreme`, the multiple is always 127, with one sign for a whole token. */
static const float *exact_inputs(bool extreme) {
    float *x = zeros(BLOCK_TOKENS * BLOCK_COLUMNS * sizeof(float));
    for (int i = 0; i < BLOCK_TOKENS * BLOCK_COLUMNS; i++) {
        int largest = i / BLOCK_COLUMNS % 2 ? 127 : -127, group = i / CODE_GROUP;
        bool is_largest = extreme || i % CODE_GROUP == group % CODE_GROUP;
        x[i] = (is_largest ? largest : rand() % 255 - 127) * (1 + group % 7) / 512.f;
    }
    return x;
}

/* The gradients of one layer, then its weights after an update: TENSOR floats for each tensor. */
enum { N_TRAINED = 11 * TENSOR };

static TrainingMatrix trained(const TrainingModel *model, int index, int outputs, int inputs) {
    Parameter weights = {.values = model->parameters + index * TENSOR,
                         .gradient = model->gradients + index * TENSOR};
    return (TrainingMatrix){.weights = weights, .outputs = outputs, .inputs = inputs};
}

static void train_model(int set, int threads, bool bf16, float *out) {
    start_again();
    Runtime *runtime = runtime_create(set, threads);
    size_t bytes = N_TRAINED * sizeof(float);
    TrainingModel model = {
        .shape = shape_with(FLOAT32),
        .parameters = random_floats(N_TRAINED, 0, 0.5f),
        .gradients = zeros(bytes),
        .first_moments = zeros(bytes),
        .second_moments = zeros(bytes),
        .bf16 = bf16,
    };
    int kv = KV_HEADS * HEAD_DIM;
    TrainingLayer layer = {
        .attention_norm = trained(&model, 0, 0, 0).weights,
        .qkv = {trained(&model, 1, DIM, DIM), trained(&model, 2, kv, DIM),
                trained(&model, 3, kv, DIM)},
        .wo = trained(&model, 4, DIM, DIM),
        .ffn_norm = trained(&model, 5, 0, 0).weights,
        .gate_up = {trained(&model, 6, HIDDEN, DIM), trained(&model, 7, HIDDEN, DIM)},
        .down = trained(&model, 8, DIM, HIDDEN),
        .rope_cos = rope_table(cosf), /* read as panels: other angles, which do as well */
        .rope_sin = rope_table(sinf),
        .window = TRAINED_TOKENS,
    };
    model.embedding = model.classifier = trained(&model, 9, VOCAB, DIM);
    model.final_norm = trained(&model, 10, 0, 0).weights;
    model.layers = &layer;
    model.shape.n_layers = 1;
    for (int norm = 0; norm <= 10; norm += 5)
        memset(model.parameters + norm * TENSOR + DIM, 0, PANEL * sizeof(float));
    int32_t tokens[2 * TRAINED_TOKENS + 1];
    for (int i = 0; i <= 2 * TRAINED_TOKENS; i++) tokens[i] = i * 7 % VOCAB;
    double loss;
    if (!train_pass(runtime, &model, tokens, tokens + 1, 2, TRAINED_TOKENS, true, 1, &loss))
        abort();
    memcpy(out, model.gradients, bytes);
    if (!adam_update(runtime, &model, 0, N_TRAINED,
                     (AdamStep){.rate = 1,
                                .beta1 = 0.9f,
                                .beta2 = 0.9f,
                                .second_scale = 1,
                                .epsilon = 0.1f,
                                .keep = 0.5f,
                                .gradient_scale = 1}))
        abort();
    memcpy(out + N_TRAINED, model.parameters, bytes);
    runtime_destroy(runtime);
}

/* `again` was computed with other threads and chunks, and must equal `actual` bit for bit. */
static bool report(int set, const char *what, const float *expected, const float *actual,
                   const float *again, int n, double tolerance) {
    double errors = 0, squares = 0;
    for (int i = 0; i < n; i++)
        errors += pow(actual[i] - expected[i], 2), squares += pow(expected[i], 2);
    double error = sqrt(errors / squares);
    bool steady = !memcmp(actual, again, n * sizeof(float)), passed = steady && error <= tolerance;
    printf("%s %s, %s: error %.1e%s\n", passed ? "ok    " : "FAILED", kernel_set_name(set), what,
           error, steady ? "" : ", and threads or chunks change it");
    return passed;
}

/* Blocks must give the product that defines them, and the same bits in tiles of every shape. */
static bool check_blocks(int set, BlockType type, bool extreme) {
    enum { N = BLOCK_TOKENS * BLOCK_ROWS };
    static float expected[N], actual[N], again[N];
    start_again();
    Runtime *runtime = runtime_create(set, 1);
    Matrix matrix = random_blocks(runtime, type, extreme);
    const float *x = exact_inputs(extreme);
    multiply_floats(runtime, &matrix, x, expected);
    multiply(runtime, &matrix, x, BLOCK_TOKENS, matrix.n_panels, actual);
    for (int tokens = 1; tokens <= 7; tokens++) { /* each with 4 panels and then 3, or 2 and 1 */
        multiply(runtime, &matrix, x, tokens, extreme ? 2 : 4, again);
        if (memcmp(actual, again, sizeof again)) break;
    }
    runtime_destroy(runtime);
    char what[32];
    snprintf(what, sizeof what, "%s%s", type.name, extreme ? " at its extremes" : "");
    return report(set, what, expected, actual, again, N, 1e-5);
}

static bool check_attention(int set, int portable, NumberType cache, int window) {
    static float expected[N_ATTENDED], actual[N_ATTENDED], again[N_ATTENDED];
    run_attention(portable, cache, window, 1, POSITIONS, expected);
    run_attention(set, cache, window, 1, POSITIONS, actual);
    run_attention(set, cache, window, MANY_THREADS, 8, again);
    const char *what = cache == FLOAT16 ? "attention, float16 cache" : "attention";
    return report(set, what, expected, actual, again, N_ATTENDED, cache == FLOAT16 ? 1e-3 : 1e-5);
}

int main(void) {
    static float expected[2 * N_TRAINED], actual[2 * N_TRAINED], again[2 * N_TRAINED];
    int portable = 0, failures = 0;
    while (strcmp(kernel_set_name(portable), "portable")) portable++;
    for (int set = 0; set <= portable; set++) {
        if (!kernel_set_supported(set)) continue;
        for (size_t i = 0; i < sizeof block_types / sizeof *block_types; i++)
            for (int extreme = 0; extreme <= 1; extreme++)
                failures += !check_blocks(set, block_types[i], extreme);
        failures += !check_attention(set, portable, FLOAT32, POSITIONS);
        failures += !check_attention(set, portable, FLOAT16, POSITIONS / 2);
        if (set == portable) break;
        for (const Format *f = formats; f < formats + sizeof formats / sizeof *f; f++) {
            run_model(portable, *f, 1, TOKENS, expected);
            run_model(set, *f, 3, TOKENS, actual);
            run_model(set, *f, 2, 1, again);
            failures += !report(set, f->name, expected, actual, again, N_LOGITS, f->tolerance);
        }
        train_model(portable, 1, false, expected);
        for (int bf16 = 0; bf16 <= kernel_set_has_bf16(set); bf16++) {
            train_model(set, 3, bf16, actual);
            train_model(set, 1, bf16, again);
            failures += !report(set, bf16 ? "bf16 training" : "training", expected, actual, again,
                                2 * N_TRAINED, bf16 ? 4e-2 : 1e-5);
        }
    }
    return failures > 0;
}
