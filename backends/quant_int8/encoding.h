/* How int8 weights and inputs are quantised and laid out, for any instruction set.
 *
 * Dot-product instructions take four bytes to a lane: a quad. With n quads in a group, quad j
 * holds columns j, j + n, j + 2 n and j + 3 n, so that vectors of quads are built without shuffles.
 * The bytes of a weight quad that OFFSET_BYTES marks are stored plus 128, as unsigned.
 *
 * A group of an input is its scale, a bias that cancels those offsets, and PARTS words a quad.
 */
#pragma once
#include "../native/kernels.h"

enum { HEADER_WORDS = 2 };

typedef union {
    float value;
    uint32_t bits;
} FloatBits;

INLINE uint32_t bits_of(float value) { return (FloatBits){.value = value}.bits; }
INLINE float float_of(uint32_t bits) { return (FloatBits){.bits = bits}.value; }

static inline int group_words(int group) { return HEADER_WORDS + group / 4 * PARTS; }

/* Where a token's input starts. The compiler is kept from seeing how it was found, or it would
 * keep an address for every word of every token, and run out of registers. */
INLINE const uint32_t *token_input(const uint32_t *x, int token, size_t stride) {
    x += token * stride;
    __asm__("" : "+r"(x));
    return x;
}

INLINE uint32_t quad_of(const int32_t v[4]) {
    return (v[0] & 255) | (v[1] & 255) << 8 | (v[2] & 255) << 16 | (uint32_t)v[3] << 24;
}

/* max |x| / 127. Comparing bits vectorises, and lets a NaN through to the result. */
INLINE float scale_of(const float *x, int group) {
    int32_t largest = 0;
    for (int i = 0; i < group; i++) largest = max_int(largest, bits_of(x[i]) & INT32_MAX);
    return float_of(largest) / 127;
}

INLINE float inverse_of(float scale) { return scale > 1e-36f ? 1 / scale : 0; }

INLINE int32_t nearest(float value) { return bits_of(value + 0x1.8p23f) - bits_of(0x1.8p23f); }

/* Only groups of OWN_GROUP can overhang the end of a row. */
INLINE const float *whole_group(const float *x, int left, int group, float spare[OWN_GROUP]) {
    if (left >= group) return x;
    memset(spare, 0, OWN_GROUP * sizeof(float));
    return memcpy(spare, x, left * sizeof(float));
}

INLINE void quantize_group(uint32_t *restrict out, const float *restrict x, int group) {
    float scale = scale_of(x, group), inverse = inverse_of(scale);
    uint32_t offset_sum = 0;
    ROLLED (quad, group / 4) {
        int32_t values[4];
        UNROLLED (i, 4) {
            values[i] = nearest(x[quad + i * (group / 4)] * inverse);
            if (OFFSET_BYTES >> 8 * i & 128) offset_sum += values[i];
        }
        UNROLLED (part, PARTS)
            out[HEADER_WORDS + quad * PARTS + part] = input_part(quad_of(values), part);
    }
    out[0] = bits_of(scale);
    out[1] = -128 * offset_sum;
}

static void quantize(uint32_t *out, const Matrix *matrix, const float *x) {
    int group = matrix->group, columns = matrix->columns;
    for (int i = 0; i < columns; i += group, out += group_words(group)) {
        float spare[OWN_GROUP];
        const float *values = whole_group(x + i, columns - i, group, spare);
        if (group == OWN_GROUP)
            quantize_group(out, values, OWN_GROUP); /* the usual size, unrolled */
        else
            quantize_group(out, values, group);
    }
}

/* A row's first quad in the group at `column`. Its next is PANEL words further on. */
INLINE uint32_t *row_quads(const Matrix *matrix, char *column, int row) {
    return (uint32_t *)(column + PANEL * format_layouts[matrix->format].header_bytes) + row % PANEL;
}

static void quantize_int8(char *group, const float *columns, int n) {
    enum { QUADS = OWN_GROUP / 4, SCALES = PANEL * 2 };
    for (int i = 0; i < n;
         i += OWN_GROUP, columns += OWN_GROUP * PANEL, group += SCALES + OWN_GROUP * PANEL)
        ROLLED (v, PANEL_VECS) {
            const float *rows = columns + v * LANES;
            vec largest = {0};
            UNROLLED (k, OWN_GROUP) largest = vec_max(largest, vec_abs(vec_load(rows + k * PANEL)));
            /* Rounded up to bfloat16 before it is used, so the short scale costs no accuracy. */
            uvec bits = ((uvec)(largest / 127) + 0xffff) >> 16;
            vec scale = (vec)(bits << 16),
                inverse = vec_select(scale > 1e-36f, 1 / scale, vec_splat(0));
            halves scales = __builtin_convertvector(bits, halves);
            memcpy(group + v * sizeof scales, &scales, sizeof scales);
            ROLLED (quad, QUADS) {
                uvec quads = {0};
                UNROLLED (k, 4) {
                    vec steps = vec_load(rows + (quad + k * QUADS) * PANEL) * inverse;
                    quads |= ((uvec)(steps + 0x1.8p23f) & 255) << 8 * k;
                }
                vec_store(group + SCALES + (quad * PANEL + v * LANES) * 4,
                          (vec)(quads ^ OFFSET_BYTES));
            }
        }
}

/* A group has n quads, and a scale of `size` bytes. Quads are built eight at a time, side by side,
 * which vectorises. */
INLINE void pack_groups(char *column, SourceRows rows, size_t first, int count, size_t columns,
                        int n, size_t size) {
    size_t depth = columns / (4 * n);
    for (size_t group = 0; group < depth; group++, column += PANEL * (size + 4 * n))
        for (int row = 0; row < count; row++) {
            size_t index = (first + row) * depth + group;
            memcpy(column + row * size, (const char *)rows.scales + index * size, size);
            const int8_t *w = (const int8_t *)rows.values + index * 4 * n;
            uint32_t *to = (uint32_t *)(column + PANEL * size) + row;
            for (int start = 0; start < n; start += 8, w += 8) {
                uint32_t quads[8];
                int some = min_int(8, n - start);
                ROLLED (j, some)
                    quads[j] = quad_of((int32_t[]){w[j], w[j + n], w[j + 2 * n], w[j + 3 * n]});
                for (int j = 0; j < some; j++) to[(start + j) * PANEL] = quads[j] ^ OFFSET_BYTES;
            }
        }
}

static void pack_stored(const Matrix *matrix, char *panel, SourceRows rows, int first, int count) {
    size_t size = format_layouts[matrix->format].header_bytes;
    if (matrix->group == 32 && size == 2) /* Q8_0, with constant sizes */
        pack_groups(panel, rows, first, count, matrix->columns, 8, 2);
    else
        pack_groups(panel, rows, first, count, matrix->columns, matrix->group / 4, size);
}

static void dequantize_int8(float *out, const Matrix *matrix, int panel) {
    int n = matrix->group / 4;
    char *column = panel_at(matrix, panel);
    for (int i = 0; i < matrix->columns; i += 4 * n, column += group_bytes(matrix))
        ROLLED (v, PANEL_VECS) {
            vec scale = vec_load_as_f32(column, v, format_layouts[matrix->format].number);
            for (int j = 0; j < n; j++) {
                uvec quads =
                    (uvec)vec_load(row_quads(matrix, column, v * LANES) + j * PANEL) ^ OFFSET_BYTES;
                UNROLLED (byte, 4)
                    vec_store(out + (i + j + byte * n) * PANEL + v * LANES,
                              __builtin_convertvector((ivec)(quads << (24 - 8 * byte)) >> 24, vec) *
                                  scale);
            }
        }
}
