/* Weights of 4 to 6 bits, for any instruction set: GGUF's block types.
 *
 *   weight = scale * (code - zero) + offset          the IQ4 types look the code up in a table
 *
 * A block is one group of 32 columns, or eight in the K types. Each box holds one number or word
 * for each of the panel's 16 rows, and only some formats have those in brackets:
 *
 *   a block   | d | (m) | (sub-scales) | (sub-offsets) | group | (seven more groups) |
 *   a group   | low 0 | low 1 | low 2 | low 3 | (high) | (high) |
 *
 * d and m are float16. Sub-scales are int8, four to a word; with them the scale is d times one,
 * and the offset m times a sub-offset. Quad j is columns 4 j to 4 j + 3, a byte each. Its low
 * nibbles are in word j % 4, in the upper halves from j = 4, and its high bits lie in the same
 * bytes of the high words.
 *
 * An input is int8 in natural order: for each group, | scale | two sums | quad 0 | ... | quad 7 |.
 */
#pragma once
#include "encoding.h"

enum { QUADS = CODE_GROUP / 4, CODE_INPUT_WORDS = 3 + QUADS };

static const int8_t iq4_values[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};

INLINE int zero_of(FormatLayout layout) {
    return layout.table ? TABLE_ZERO : layout.offsets ? 0 : 1 << (layout.weight_bits - 1);
}

/* Each part of a group has a scale of its own. */
INLINE int parts_of(FormatLayout layout) { return layout.sub_scales == 16 ? 2 : 1; }

INLINE int groups_of(FormatLayout layout) { return layout.sub_scales ? 8 : 1; } /* in a block */

/* A word serves several quads, and often spans two cache lines, so it is loaded only once. */
INLINE uvec word_at(const char *words, int index, int v) {
    return in_register((uvec)vec_load(words + (index * PANEL + v * LANES) * 4));
}

INLINE vec byte_of_words(const char *words, int index, int v) {
    return __builtin_convertvector(
        (ivec)(word_at(words, index / 4, v) << (24 - index % 4 * 8)) >> 24, vec);
}

/* Quad j of one group, for the v-th vector of rows, ready for products. */
INLINE uvec unpack_quad(const char *block, int group, int v, int j, FormatLayout layout) {
    const int bits = layout.weight_bits;
    const char *words = block + PANEL * (layout.header_bytes + 4 * bits * group);
    uvec codes = word_at(words, j % 4, v) >> j / 4 * 4 & 0x0f0f0f0f;
    if (bits > 4) {
        uvec high = word_at(words, bits == 5 ? 4 : 4 + j / 4, v);
        int at = bits == 5 ? j : j % 4 * 2;
        codes |=
            (at < 4 ? high << (4 - at) : high >> (at - 4)) & (bits == 5 ? 0x10101010 : 0x30303030);
    }
    return layout.table ? look_up(iq4_values, codes) : codes;
}

INLINE vec unpack_scale(const char *block, int group, int v, int part, FormatLayout layout) {
    vec d = vec_load_as_f32(block, v, FLOAT16);
    const char *sub = block + PANEL * (layout.offsets ? 4 : 2);
    return layout.sub_scales ? d * byte_of_words(sub, group * parts_of(layout) + part, v) : d;
}

INLINE vec unpack_offset(const char *block, int group, int v, FormatLayout layout) {
    if (!layout.offsets) return vec_splat(0);
    vec m = vec_load_as_f32(block + PANEL * 2, v, FLOAT16);
    return layout.sub_scales ? m * byte_of_words(block + PANEL * 4, 8 + group, v) : m;
}

/* All of the above for one vector of rows. */
typedef struct {
    uvec quads[QUADS];
    vec scales[2], offset;
} Group;

INLINE Group unpack_group(const char *block, int group, int v, FormatLayout layout) {
    Group out = {.offset = unpack_offset(block, group, v, layout)};
    UNROLLED (j, QUADS) out.quads[j] = unpack_quad(block, group, v, j, layout);
    UNROLLED (part, parts_of(layout))
        out.scales[part] = unpack_scale(block, group, v, part, layout);
    return out;
}

static int code_input_words(int group) { return group / CODE_GROUP * CODE_INPUT_WORDS; }

/* Whether a part's products are added in 16 bits from first to last. They start from the bias and
 * may wrap round, since the result fits: at worst it is 16 * 16 * 127, or 8 * 32 * 127. */
INLINE bool has_short_bias(FormatLayout layout) {
    return SHORT_SUMS && !layout.offsets && !layout.table;
}

typedef uint32_t Quad __attribute__((vector_size(16))); /* with each byte widened */

/* The bias that cancels the zero, given the sum of a part's quads. A short bias has 16 bits for
 * each half of a quad. */
INLINE uint32_t bias_of(Quad sums, FormatLayout layout) {
    uint32_t low = -zero_of(layout) * (sums[0] + sums[1]);
    uint32_t high = -zero_of(layout) * (sums[2] + sums[3]);
    return has_short_bias(layout) ? (low & 0xffff) | high << 16 : low + high;
}

/* The two sums are each part's bias; or, with offsets, the first is the sum of the floats. */
static void quantize_for_codes(uint32_t *restrict out, const Matrix *matrix,
                               const float *restrict x) {
    const FormatLayout layout = format_layouts[matrix->format];
    for (int first = 0; first < matrix->columns; first += CODE_GROUP, out += CODE_INPUT_WORDS) {
        float spare[CODE_GROUP];
        const float *values = whole_group(x + first, matrix->columns - first, CODE_GROUP, spare);
        float scale = scale_of(values, CODE_GROUP), inverse = inverse_of(scale);
        int32_t steps[CODE_GROUP];
        int8_t bytes[CODE_GROUP];
        ROLLED (i, CODE_GROUP) bytes[i] = (int8_t)(steps[i] = nearest(values[i] * inverse));
        Quad sums[2] = {0};
        UNROLLED (j, QUADS) {
            Quad quad;
            memcpy(&quad, steps + 4 * j, sizeof quad);
            sums[j / 4] += quad;
        }
        if (parts_of(layout) == 1) sums[0] += sums[1];
        out[0] = bits_of(scale);
        UNROLLED (part, 2) out[1 + part] = bias_of(sums[part], layout);
        if (layout.offsets)
            out[1] = bits_of(scale * (int32_t)(sums[0][0] + sums[0][1] + sums[0][2] + sums[0][3]));
        memcpy(out + 3, bytes, sizeof bytes);
    }
}

INLINE void dequantize_codes(float *out, const Matrix *matrix, int panel, WeightFormat format) {
    const FormatLayout layout = format_layouts[format];
    const char *block = panel_at(matrix, panel);
    for (int i = 0; i < matrix_depth(matrix); i++, block += group_bytes(matrix))
        for (int g = 0; g < matrix->group / CODE_GROUP; g++, out += CODE_GROUP * PANEL)
            ROLLED (v, PANEL_VECS) {
                Group group = unpack_group(block, g, v, layout);
                ROLLED (column, CODE_GROUP) {
                    uvec top = group.quads[column / 4] << (24 - column % 4 * 8);
                    ivec code =
                        zero_of(layout) ? (ivec)(top >> 24) - zero_of(layout) : (ivec)top >> 24;
                    vec scale = group.scales[column * parts_of(layout) / CODE_GROUP];
                    vec_store(out + column * PANEL + v * LANES,
                              __builtin_convertvector(code, vec) * scale + group.offset);
                }
            }
}

/* Quantise to Q4_0 or Q5_0, for a self-draft model. The weight of greatest
 * magnitude takes code 0, which lies furthest from the zero. */
INLINE void quantize_codes(char *block, const float *columns, int n, WeightFormat format) {
    const FormatLayout layout = format_layouts[format];
    const int bits = layout.weight_bits, zero = zero_of(layout);
    for (int i = 0; i < n;
         i += CODE_GROUP, columns += CODE_GROUP * PANEL, block += PANEL * (2 + 4 * bits))
        ROLLED (v, PANEL_VECS) {
            vec high = {0}, low = {0};
            UNROLLED (k, CODE_GROUP) {
                vec weights = vec_load(columns + k * PANEL + v * LANES);
                high = vec_max(high, weights), low = vec_max(low, -weights);
            }
            vec step = vec_select(high > low, -high, low) / (float)zero;
            halves rounded = vec_to_f16(vec_select(vec_abs(step) < 65504.f, step, vec_splat(0)));
            memcpy(block + v * sizeof rounded, &rounded, sizeof rounded);
            vec scale = vec_load_f16(&rounded);
            vec inverse = vec_select(scale != 0.f, 1 / scale, vec_splat(0));
            uvec words[5] = {0};
            UNROLLED (k, CODE_GROUP) {
                vec steps = vec_load(columns + k * PANEL + v * LANES) * inverse;
                steps = -vec_max(-vec_max(steps, vec_splat(-zero)), vec_splat(1 - zero));
                uvec code = (uvec)(steps + (0x1.8p23f + zero)) & 63;
                int j = k / 4, byte = k % 4 * 8;
                words[j % 4] |= (code & 15) << (byte + j / 4 * 4);
                if (bits == 5) words[4] |= code >> 4 << (byte + j);
            }
            UNROLLED (word, bits)
                vec_store(block + PANEL * 2 + (word * PANEL + v * LANES) * 4, (vec)words[word]);
        }
}
