/* Each GGUF type scatters its bits in its own way. Those with blocks of 256 weights
 * are first read into one plain form. */
#include "../native/kernels.h"

#include <string.h>

/* The code is specialised for each format, so that its loops unroll and vectorise. */
#define SPECIALISED static inline __attribute__((always_inline))

typedef struct {
    uint8_t d[2], m[2]; /* float16 */
    int8_t sub[16];     /* sub-scales; or eight of them and then eight sub-offsets */
    uint8_t codes[8 * CODE_GROUP];
} Block;

/* n bytes hold the low four bits of 2 n codes: the first n in their lower halves. */
static inline void read_nibbles(uint8_t *restrict codes, const uint8_t *restrict from, int n) {
    for (int i = 0; i < n; i++) codes[i] = from[i] & 15, codes[n + i] = from[i] >> 4;
}

/* Q4_K and Q5_K: | d | dmin | sixteen 6-bit numbers | (256 high bits) | nibbles | */
SPECIALISED void read_k(Block *restrict out, const uint8_t *restrict from, int bits) {
    memcpy(out->d, from, 2);
    memcpy(out->m, from + 2, 2);
    const uint8_t *six = from + 4, *high = from + 16, *low = high + 32 * (bits - 4);
    for (int i = 0; i < 4; i++) { /* the file subtracts its offsets */
        out->sub[i] = six[i] & 63;
        out->sub[4 + i] = (six[8 + i] & 15) | (six[i] >> 6) << 4;
        out->sub[8 + i] = -(six[4 + i] & 63);
        out->sub[12 + i] = -(six[8 + i] >> 4 | (six[4 + i] >> 6) << 4);
    }
    for (int pair = 0; pair < 4; pair++) read_nibbles(out->codes + 64 * pair, low + 32 * pair, 32);
    for (int group = 0; bits == 5 && group < 8; group++)
        for (int i = 0; i < 32; i++) out->codes[32 * group + i] |= (high[i] >> group & 1) << 4;
}

/* | nibbles | 256 pairs of high bits | 16 sub-scales | d | */
static void read_q6_k(Block *restrict out, const uint8_t *restrict from) {
    for (int half = 0; half < 2; half++)
        read_nibbles(out->codes + 128 * half, from + 64 * half, 64);
    for (int group = 0; group < 8; group++)
        for (int i = 0; i < 32; i++)
            out->codes[32 * group + i] |= (from[128 + group / 4 * 32 + i] >> group % 4 * 2 & 3)
                                          << 4;
    memcpy(out->sub, from + 192, 16);
    memcpy(out->d, from + 208, 2);
}

/* | d | the sub-scales' high 2 bits | their low 4 | nibbles | */
static void read_iq4_xs(Block *out, const uint8_t *from) {
    memcpy(out->d, from, 2);
    for (int group = 0; group < 8; group++) {
        int low = from[4 + group / 2] >> group % 2 * 4 & 15;
        out->sub[group] = (low | (from[2 + group / 4] >> group % 4 * 2 & 3) << 4) - 32;
        read_nibbles(out->codes + 32 * group, from + 8 + 16 * group, 16);
    }
}

SPECIALISED void write_block(char *to, int row, const Block *block, const FormatLayout *layout) {
    const int bits = layout->weight_bits, float16s = layout->offsets ? 2 : 1;
    memcpy(to + 2 * row, block->d, 2);
    if (layout->offsets) memcpy(to + 2 * (PANEL + row), block->m, 2);
    to += 2 * PANEL * float16s + 4 * row;
    for (int i = 0; i < layout->header_bytes - 2 * float16s; i += 4, to += 4 * PANEL)
        memcpy(to, block->sub + i, 4);
    for (int first = 0; first < 8 * CODE_GROUP; first += CODE_GROUP) {
        uint32_t quads[8], words[6] = {0};
        memcpy(quads, block->codes + first, sizeof quads);
        for (int j = 0; j < 4; j++)
            words[j] = (quads[j] & 0x0f0f0f0f) | (quads[4 + j] & 0x0f0f0f0f) << 4;
        for (int j = 0; bits > 4 && j < 8; j++)
            words[bits == 5 ? 4 : 4 + j / 4] |= (quads[j] >> 4 & 0x03030303)
                                                << (bits == 5 ? j : j % 4 * 2);
        for (int word = 0; word < bits; word++, to += 4 * PANEL) memcpy(to, words + word, 4);
    }
}

/* Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL: | d | (m) | (32 high bits) | nibbles |
 * Their nibbles are already in a panel's order, so whole words are copied. */
SPECIALISED void copy_block(char *to, int row, const uint8_t *from, const FormatLayout *layout) {
    for (int i = 0; i < layout->header_bytes; i += 2, from += 2, to += 2 * PANEL)
        memcpy(to + 2 * row, from, 2);
    to += 4 * row;
    if (layout->weight_bits == 5) {
        uint32_t high, word = 0;
        memcpy(&high, from, 4);
        for (int j = 0; j < 8; j++) /* the product spreads four bits over four bytes */
            word |= ((high >> 4 * j & 15) * 0x00204081 & 0x01010101) << j;
        memcpy(to + 16 * PANEL, &word, 4);
        from += 4;
    }
    for (int word = 0; word < 4; word++) memcpy(to + word * 4 * PANEL, from + word * 4, 4);
}

SPECIALISED void pack_block(char *to, int row, const uint8_t *from, WeightFormat format) {
    const FormatLayout *layout = &format_layouts[format];
    Block block;
    switch (format) {
    case W_Q4_K:
    case W_Q5_K: read_k(&block, from, layout->weight_bits); break;
    case W_Q6_K: read_q6_k(&block, from); break;
    case W_IQ4_XS: read_iq4_xs(&block, from); break;
    default: copy_block(to, row, from, layout); return;
    }
    write_block(to, row, &block, layout);
}

/* The panel is written in order, since unlike the rows it is not in the cache. */
SPECIALISED void pack_rows(const Matrix *matrix, char *panel, const uint8_t *rows, size_t row_bytes,
                           int count, WeightFormat format) {
    const size_t depth = matrix_depth(matrix), stride = group_bytes(matrix);
    for (size_t i = 0, block_bytes = row_bytes / depth; i < depth; i++)
        for (int row = 0; row < count; row++)
            pack_block(panel + i * stride, row, rows + row * row_bytes + i * block_bytes, format);
}

void pack_gguf_blocks(const Matrix *matrix, char *panel, SourceRows rows, int first, int count) {
    const uint8_t *from = (const uint8_t *)rows.values + first * rows.row_bytes;
#define PACK_IF(name)                                                                              \
    if (matrix->format == name) pack_rows(matrix, panel, from, rows.row_bytes, count, name)
    PACK_IF(W_Q4_0);
    PACK_IF(W_Q4_1);
    PACK_IF(W_Q5_0);
    PACK_IF(W_Q5_1);
    PACK_IF(W_Q4_K);
    PACK_IF(W_Q5_K);
    PACK_IF(W_Q6_K);
    PACK_IF(W_IQ4_NL);
    PACK_IF(W_IQ4_XS);
}
