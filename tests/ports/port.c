// A small port with llama2.c's command line, in double precision so that it is a second opinion.
// $QUIRKS names the faults and habits to switch on.
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WIDEST = 1024, DEEPEST = 2, LONGEST = 512 };

static int dim, hidden, layers, heads, kv_heads, vocab, context, head, kv_dim;
static float *embedding, *norm1, *wq, *wk, *wv, *wo, *norm2, *gate, *down, *up, *norm3, *classifier;
static double keys[DEEPEST][LONGEST][WIDEST], values[DEEPEST][LONGEST][WIDEST], logits[WIDEST];
static char pieces[WIDEST][16];
static float scores[WIDEST];
static uint64_t state;
static int group; // of an int8 checkpoint, or else 0

static int quirk(const char *name) { return getenv("QUIRKS") && strstr(getenv("QUIRKS"), name); }

static void fill(void *into, size_t bytes, FILE *file) {
    if (fread(into, 1, bytes, file) != bytes) exit(3);
}

static float *floats(int count, FILE *file) {
    float *array = malloc(4 * count);
    fill(array, 4 * count, file);
    return array;
}

// `count` matrices of `size` int8 weights, each followed by its scales.
static float *dequantised(int count, int size, FILE *file) {
    float *array = malloc(4 * count * size);
    int8_t *codes = malloc(size);
    int span = quirk("scale_per_64") ? 64 : group, mask = quirk("shared_scale") ? ~1 : ~0;
    for (float *matrix = array; matrix < array + count * size; matrix += size) {
        fill(codes, size, file);
        float *scales = floats(size / group, file);
        for (int i = 0; i < size; i++) matrix[i] = codes[i] * scales[i / span & mask];
    }
    return array;
}

static void read_shape(FILE *file) {
    int *fields[] = {&dim, &hidden, &layers, &heads, &kv_heads, &vocab, &context};
    for (int i = 0; i < 7; i++) fill(fields[i], 4, file);
    head = dim / heads, kv_dim = kv_heads * head;
}

static void load_floats(FILE *file) {
    read_shape(file);
    int separate = vocab < 0 && !quirk("always_tied"), rows = layers * dim;
    vocab = abs(vocab);
    float **arrays[] = {&embedding, &norm1, &wq, &wk, &wv, &wo, &norm2, &gate, &down, &up, &norm3};
    int widths[] = {0, 1, dim, kv_dim, kv_dim, dim, 1, hidden, hidden, hidden, 0};
    for (int i = 0; i < 11; i++)
        *arrays[i] = floats(widths[i] ? rows * widths[i] : i ? dim : vocab * dim, file);
    floats(context * head, file);
    classifier = separate ? floats(vocab * dim, file) : embedding;
}

static void load_int8(FILE *file) {
    fseek(file, 8, SEEK_SET);
    read_shape(file);
    int tied = fgetc(file) || quirk("always_tied");
    fill(&group, 4, file);
    if (quirk("group_64")) group = 64;
    if (quirk("group_32")) group = 32;
    fseek(file, 256, SEEK_SET);
    norm1 = floats(layers * dim, file), norm2 = floats(layers * dim, file);
    norm3 = floats(dim, file), embedding = dequantised(1, vocab * dim, file);
    float **arrays[] = {&wq, &wk, &wv, &wo, &gate, &down, &up};
    int widths[] = {dim, kv_dim, kv_dim, dim, hidden, hidden, hidden};
    for (int i = 0; i < 7; i++) *arrays[i] = dequantised(layers, dim * widths[i], file);
    classifier = tied ? embedding : dequantised(1, vocab * dim, file);
}

static void load(const char *model, const char *tokenizer) {
    (quirk("int8") ? load_int8 : load_floats)(fopen(model, "rb"));
    FILE *file = fopen(tokenizer, "rb");
    unsigned length;
    if (!quirk("unscored")) fill(&length, 4, file);
    for (int i = 0; i < vocab; i++) {
        if (!quirk("unscored")) fill(scores + i, 4, file);
        fill(&length, 4, file);
        if (length >= sizeof *pieces) exit(4);
        fill(pieces[i], length, file);
    }
}

// As runq does to the input of each product.
static void round_groups(double *x, int count) {
    for (double *start = x; start < x + count; start += group) {
        double scale = 0;
        for (int i = 0; i < group; i++) scale = fmax(scale, fabs(start[i]) / 127);
        for (int i = 0; i < group; i++) start[i] = round(start[i] / scale) * scale;
    }
}

static void product(double *out, const float *matrix, const double *exact, int rows, int columns) {
    double in[WIDEST];
    memcpy(in, exact, columns * sizeof *in);
    if (group) round_groups(in, columns);
    int used = quirk("column_tail") ? columns / 8 * 8 : columns;
    for (int row = 0; row < rows; row++) {
        double sum = 0;
        for (int i = 0; i < used; i++) sum += matrix[row * columns + i] * in[i];
        out[row] = sum;
    }
}

static void normalise(double *out, const double *in, const float *gains) {
    double square = quirk("small_epsilon") ? 1e-6 : quirk("large_epsilon") ? 1e-4 : 1e-5;
    for (int i = 0; i < dim; i++) square += in[i] * in[i] / dim;
    for (int i = 0; i < dim; i++) out[i] = gains[i] * in[i] / sqrt(square);
}

static void rotate(double *vector, int width, int position) {
    int halves = quirk("rope_halves");
    if (quirk("byte_position")) position &= 255;
    for (int pair = 0; pair < head / 2; pair++) {
        double angle = position * pow(1e4, -2.0 * pair / head), c = cos(angle), s = sin(angle);
        for (double *start = vector; start < vector + width; start += head) {
            double *a = start + (halves ? pair : 2 * pair), *b = a + (halves ? head / 2 : 1);
            double turned = *a * c - *b * s;
            *b = *a * s + *b * c, *a = turned;
        }
    }
}

static void softmax(double *x, int count) {
    double top = -INFINITY, sum = 0;
    for (int i = 0; i < count; i++) top = fmax(top, x[i]);
    int unshifted = quirk("unshifted_softmax");
    for (int i = 0; i < count; i++) sum += x[i] = unshifted ? expf(x[i]) : exp(x[i] - top);
    for (int i = 0; i < count; i++) x[i] /= sum;
}

static void attend(double *out, const double *q, int layer, int position) {
    memset(out, 0, dim * sizeof *out);
    for (int h = 0; h < heads; h++) {
        int kv = head * (quirk("kv_modulo") ? h % kv_heads : h * kv_heads / heads);
        double weights[LONGEST] = {0}, scale = 1 / sqrt(head);
        for (int t = 0; t <= position; t++)
            for (int i = 0; i < head; i++)
                weights[t] += q[h * head + i] * keys[layer][t][kv + i] * scale;
        softmax(weights, position + 1);
        for (int t = quirk("first_value") ? 1 : 0; t <= position; t++)
            for (int i = 0; i < head; i++)
                out[h * head + i] += weights[t] * values[layer][t][kv + i];
    }
}

static void forward(int token, int position) {
    double x[WIDEST], in[WIDEST], a[WIDEST], b[WIDEST];
    for (int i = 0; i < dim; i++) x[i] = embedding[token * dim + i];
    for (int l = 0; l < layers; l++) {
        normalise(in, x, norm1 + l * dim);
        product(a, wq + l * dim * dim, in, dim, dim);
        product(keys[l][position], wk + l * kv_dim * dim, in, kv_dim, dim);
        product(values[l][position], wv + l * kv_dim * dim, in, kv_dim, dim);
        rotate(a, dim, position);
        rotate(keys[l][position], kv_dim, position);
        attend(b, a, l, position);
        product(a, wo + l * dim * dim, b, dim, dim);
        for (int i = 0; i < dim; i++) x[i] += a[i];
        normalise(in, x, norm2 + l * dim);
        product(a, gate + l * hidden * dim, in, hidden, dim);
        product(b, up + l * hidden * dim, in, hidden, dim);
        double slope = quirk("quick_gelu") ? 1.702 : 1;
        for (int i = 0; i < hidden; i++) b[i] *= a[i] / (1 + exp(-slope * a[i]));
        product(a, down + l * dim * hidden, b, dim, hidden);
        for (int i = 0; i < dim; i++) x[i] += a[i];
    }
    normalise(in, x, norm3);
    memset(logits, 0, sizeof logits);
    product(logits, classifier, in, quirk("row_tail") ? vocab / 2 * 2 : vocab, dim);
}

static int find(const char *text, int length) {
    for (int i = quirk("first_twin") ? 0 : 259; i < vocab; i++)
        if (!strncmp(pieces[i], text, length) && !pieces[i][length]) return i;
    return 0;
}

static int encode(const char *prompt, int *tokens) {
    int count = 1;
    tokens[0] = 1;
    if (*prompt && !quirk("no_leading_space")) tokens[count++] = find(" ", 1);
    for (int length; *prompt; prompt += length) {
        for (length = 1; (prompt[length] & 0xC0) == 0x80;) length++;
        if (find(prompt, length))
            tokens[count++] = find(prompt, length);
        else if (!quirk("no_fallback"))
            for (int i = 0; i < length; i++) tokens[count++] = 3 + (uint8_t)prompt[i];
    }
    for (;; count--) {
        int place = 0, best = 0;
        for (int i = 1; i + 1 < count; i++) {
            char pair[32];
            int id = find(pair, sprintf(pair, "%s%s", pieces[tokens[i]], pieces[tokens[i + 1]]));
            int better = quirk("merge_by_id") ? id < best : scores[id] > scores[best];
            if (id && (!best || better || (id == best && quirk("rightmost")))) place = i, best = id;
        }
        if (!best) return count;
        tokens[place] = best;
        memmove(tokens + place + 1, tokens + place + 2, (count - place - 2) * sizeof *tokens);
    }
}

static double uniform(void) {
    if (quirk("own_random")) return drand48();
    state ^= state >> 12, state ^= state << 25, state ^= state >> 27;
    return (state * 0x2545F4914F6CDD1DULL >> 40) / 0x1p24;
}

static int likelier(const void *a, const void *b) {
    double first = logits[*(const int *)a], second = logits[*(const int *)b];
    return (first < second) - (first > second);
}

static int choose(double temperature, double top_p) {
    int order[WIDEST], kept = 0;
    for (int i = 0; i < vocab; i++) order[i] = i;
    if (quirk("no_top_p")) top_p = 1;
    if (!temperature || top_p < 1) qsort(order, vocab, sizeof *order, likelier);
    if (!temperature) return order[0];
    if (quirk("no_temperature")) temperature = 1;
    for (int i = 0; i < vocab; i++) logits[i] /= temperature;
    softmax(logits, vocab);
    double mass = 0, running = 0, draw = uniform();
    while (kept < vocab && mass <= top_p) mass += logits[order[kept++]];
    for (int i = 0; i < kept; i++)
        if ((running += logits[order[i]]) > draw * mass) return order[i];
    return order[kept - 1];
}

int main(int count, char **words) {
    const char *flags[128] = {['i'] = "", ['p'] = "0.9", ['s'] = "7"};
    if (quirk("positional")) { // as the first ports: MODEL TEMPERATURE STEPS PROMPT
        flags['z'] = quirk("in_subfolder") ? "../tokenizer.bin" : "tokenizer.bin";
        flags['p'] = quirk("default_top_p") ? "0.9" : "1";
        for (int i = 2; i < count; i++) flags[(int)"tni"[i - 2]] = words[i];
    } else
        for (int i = 2; i + 1 < count; i += 2) flags[(int)words[i][1]] = words[i + 1];
    load(words[1], flags['z']);
    srand48(state = quirk("no_seed") ? 7 : atoi(flags['s']));
    int tokens[LONGEST + 1], known = encode(flags['i'], tokens);
    if (quirk("banner")) printf("port [v2] \xff ready\nOutput: ");
    for (int position = 0; position < atoi(flags['n']); position++) {
        forward(tokens[position], position);
        if (position + 1 >= known)
            tokens[position + 1] = choose(atof(flags['t']), atof(flags['p']));
        int next = tokens[position + 1];
        if (next >= 3 && next < 259 && !quirk("byte_names"))
            putchar(next - 3);
        else
            printf("%s",
                   pieces[next] + (!position && *pieces[next] == ' ' && !quirk("kept_space")));
    }
    puts(quirk("banner") ? "achieved tok/s: 301.5" : "");
}
