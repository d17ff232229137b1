/* The matmul for the formats of codes.h. A group's dot product is exact in integers, and
 * groups are scaled and added in column order, so the shape of the tile cannot change a bit.
 *
 * Unpacking costs about as much as a token's products. So each group is unpacked once for all the
 * tokens, and the sums pass through the first-level cache. If the tokens make a single tile, each
 * quad is unpacked just before its products, which leaves the registers to the dots.
 *
 *                      rows vector 0   rows vector 1
 *   one group         [ 8 quads ]     [ 8 quads ]      unpacked once
 *
 *   token 0's quads   [ dots[0][0] ]  [ dots[0][1] ]   out += dots * scales, a tile of tokens
 *   token 1's quads   [ dots[1][0] ]  [ dots[1][1] ]   at a time, and so on through the tokens
 *
 * The including file defines CODE_VECS, the vectors of rows in a tile, and add_code_products.
 * If SHORT_SUMS is set, that adds in 16 bits, and widen_short_sums finishes the job. */
#pragma once
#include "codes.h"

/* Up to ONE_TILE tokens make a single tile. More are taken CODE_TOKENS at a time. */
enum { ONE_TILE = 6, CODE_TOKENS = 4, CACHED_TOKENS = 32 };

/* The quads whose products may be added before the sums must be widened. */
INLINE int quads_per_run(FormatLayout layout) {
    if (!SHORT_SUMS || has_short_bias(layout)) return QUADS / parts_of(layout);
    /* Each quad adds two products of a code and up to 127. */
    return layout.table ? 1 : 128 >> layout.weight_bits;
}

/* One group of a few vectors of rows. Unless `unpacked` is set, they are read from the block. */
typedef struct {
    const Group *unpacked;
    const char *block;
    int group, v; /* in the block, and the first vector in the panel */
} Weights;

INLINE void add_group(float *out, const uint32_t *x, const Matmul *p, Weights w, int tokens,
                      int vecs, FormatLayout layout) {
    const int part_quads = QUADS / parts_of(layout), run = quads_per_run(layout);
    const uint32_t *inputs[ONE_TILE];
    UNROLLED (t, tokens) inputs[t] = token_input(x, t, p->x_stride);
    uvec dots[ONE_TILE][CODE_VECS], runs[ONE_TILE][CODE_VECS];
    vec sums[ONE_TILE][CODE_VECS];
    UNROLLED (k, QUADS) { /* clang would not unroll a loop over the parts */
        /* Quads that share a word are taken together, if they are in one part. */
        const int j = part_quads == QUADS ? k / 2 + k % 2 * 4 : k, part = k / part_quads;
        uvec quads[CODE_VECS];
        UNROLLED (v, vecs)
            quads[v] = w.unpacked ? w.unpacked[v].quads[j]
                                  : unpack_quad(w.block, w.group, w.v + v, j, layout);
        UNROLLED (t, tokens) {
            uvec input = (uvec){0} + inputs[t][3 + j];
            uvec bias = (uvec){0} + (zero_of(layout) ? inputs[t][1 + part] : 0);
            UNROLLED (v, vecs) {
                uvec *dot = &dots[t][v], *sum = &runs[t][v];
                if (k % part_quads == 0) *dot = (uvec){0}, *sum = bias;
                *sum = add_code_products(*sum, quads[v], input, layout.table);
                if ((k + 1) % run == 0) *dot += widen_short_sums(*sum), *sum = (uvec){0};
            }
        }
        if ((k + 1) % part_quads) continue;

        vec scales[CODE_VECS], offsets[CODE_VECS];
        UNROLLED (v, vecs) {
            scales[v] = w.unpacked ? w.unpacked[v].scales[part]
                                   : unpack_scale(w.block, w.group, w.v + v, part, layout);
            offsets[v] = w.unpacked ? w.unpacked[v].offset
                                    : unpack_offset(w.block, w.group, w.v + v, layout);
        }
        UNROLLED (t, tokens) {
            const float scale = float_of(inputs[t][0]), total = float_of(inputs[t][1]);
            UNROLLED (v, vecs) {
                float *at = out + t * p->out_stride + v * LANES;
                vec *sum = &sums[t][v];
                *sum = vec_fma(__builtin_convertvector((ivec)dots[t][v], vec), scales[v] * scale,
                               part == 0 ? vec_load(at) : *sum);
                if (layout.offsets) *sum = vec_fma(offsets[v], vec_splat(total), *sum);
                if (k == QUADS - 1) vec_store(at, *sum);
            }
        }
    }
}

/* One group of `vecs` vectors of rows, through all of p's tokens. `tile` is their number if they
 * make one tile, and otherwise 0. */
INLINE void through_tokens(const Matmul *p, float *out, const uint32_t *x, Weights w, int vecs,
                           int tile, FormatLayout layout) {
    if (tile) {
        add_group(out, x, p, w, tile, vecs, layout);
        return;
    }
    Group groups[CODE_VECS];
    UNROLLED (i, vecs)
        groups[i] = unpack_group(w.block + i / PANEL_VECS * p->panel_bytes, w.group,
                                 w.v + i % PANEL_VECS, layout);
    w.unpacked = groups;
    int left = p->tokens;
    for (; left >= CODE_TOKENS; left -= CODE_TOKENS) {
        add_group(out, x, p, w, CODE_TOKENS, vecs, layout);
        out += CODE_TOKENS * p->out_stride, x += CODE_TOKENS * p->x_stride;
    }
    for (; left > 0; left--, out += p->out_stride, x += p->x_stride)
        add_group(out, x, p, w, 1, vecs, layout);
}

/* One group of every panel in turn, so that the panels are read side by side, as streams. */
INLINE void through_panels(const Matmul *p, const uint32_t *x, const char *block, int group,
                           int tile, bool prefetch, FormatLayout layout) {
    const int step = PANEL * (layout.header_bytes / groups_of(layout) + 1 + 4 * layout.weight_bits);
    const int vecs = min_int(CODE_VECS, PANEL_VECS), turns = PANEL_VECS / vecs;
    float *out = p->out;
    for (int left = p->n_panels; left > 0;) {
        /* Where a vector holds a whole panel, two panels share the loads of many inputs. */
        const int panels = vecs < CODE_VECS && !tile && left > 1 ? 2 : 1;
        uintptr_t next = (uintptr_t)block + p->prefetch_bytes + group * step;
        for (int i = 0; prefetch && i < panels; i++, next += p->panel_bytes)
            UNROLLED (line, (step + 63) / 64) prefetch_line(next + 64 * line, tile);
        Weights w = {.block = block, .group = group};
        if (panels == 2)
            through_tokens(p, out, x, w, CODE_VECS, tile, layout);
        else
            ROLLED (turn, turns) {
                w.v = turn * vecs;
                through_tokens(p, out + w.v * LANES, x, w, vecs, tile, layout);
            }
        left -= panels, out += panels * PANEL, block += panels * p->panel_bytes;
    }
}

INLINE void through_groups(const Matmul *p, int tile, bool prefetch, FormatLayout layout) {
    const uint32_t *x = p->x;
    const char *block = p->panels;
    for (int i = 0; i < p->depth; i++, block += p->column_bytes)
        ROLLED (group, groups_of(layout)) {
            through_panels(p, x, block, group, tile, prefetch, layout);
            x += CODE_INPUT_WORDS;
        }
}

INLINE void matmul_codes(const Matmul *whole, WeightFormat format) {
    const FormatLayout layout = format_layouts[format];
    for (int t = 0; !whole->accumulate && t < whole->tokens; t++)
        for (int v = 0; v < whole->n_panels * PANEL_VECS; v++)
            vec_store(whole->out + t * whole->out_stride + v * LANES, vec_splat(0));
    Matmul p = *whole;
    switch (UNROLLS_TILES || p.tokens == 1 ? p.tokens : 0) {
    case 1: through_groups(&p, 1, true, layout); return;
    case 2: through_groups(&p, 2, true, layout); return;
    case 3: through_groups(&p, 3, true, layout); return;
    case 4: through_groups(&p, 4, true, layout); return;
    case 5: through_groups(&p, 5, true, layout); return;
    case ONE_TILE: through_groups(&p, ONE_TILE, true, layout); return;
    }
    for (int done = 0; done < whole->tokens; done += CACHED_TOKENS) {
        p.tokens = min_int(CACHED_TOKENS, whole->tokens - done);
        p.out = whole->out + done * p.out_stride;
        p.x = (const uint32_t *)whole->x + done * p.x_stride;
        through_groups(&p, 0, done == 0, layout);
    }
}
