/* The float matrix product, for any instruction set.
 *
 * A tile keeps the sums of a few tokens by a few panels in registers. Each sum is one chain of
 * multiply-adds in column order, so the shape of the tile cannot change a bit of it.
 * One token is bound by memory: it reads four panels as four streams. Six are bound by arithmetic.
 */
#pragma once
#include "../native/kernels.h"

enum { TILE_TOKENS = 6, TILE_PANELS = 4 };

INLINE bool tile_fits(int tokens, int panels) {
    return tokens * panels * PANEL_VECS <= ACCUMULATORS;
}

/* Tiles that use the same panels each prefetch their own part of the panels that come next. */
typedef struct {
    ptrdiff_t start, step;
} Prefetch;

/* tokens, panels and type are constants wherever this is inlined. */
INLINE void tile(const Product *p, int token, int panel, Prefetch prefetch, int tokens, int panels,
                 NumberType type) {
    float *out = p->out + token * p->out_stride + panel * PANEL;
    const float *x = p->x + token * p->x_stride;
    const char *column = p->panels + panel * p->panel_bytes;
    uintptr_t next = (uintptr_t)column + prefetch.start; /* may lie past the weights */

    vec sums[TILE_TOKENS][TILE_PANELS * PANEL_VECS];
    UNROLLED (t, tokens)
        UNROLLED (v, panels * PANEL_VECS)
            sums[t][v] = p->resume ? vec_load(out + t * p->out_stride + v * LANES) : vec_all(0);

    for (const float *end = x + p->depth; x < end; x++) {
        UNROLLED (i, panels) prefetch_line(next + i * p->panel_bytes, tokens == 1);
        UNROLLED (i, panels) {
            vec weights[PANEL_VECS];
            UNROLLED (v, PANEL_VECS) weights[v] = vec_widen(column + i * p->panel_bytes, v, type);
            UNROLLED (t, tokens) {
                vec input = vec_all(x[t * p->x_stride]), *sum = &sums[t][i * PANEL_VECS];
                UNROLLED (v, PANEL_VECS) sum[v] = vec_fma(weights[v], input, sum[v]);
            }
        }
        column += p->column_bytes;
        next += prefetch.step;
    }

    UNROLLED (t, tokens)
        UNROLLED (v, panels * PANEL_VECS)
            vec_store(out + t * p->out_stride + v * LANES, sums[t][v]);
}

/* Take some tokens through all the panels, in the widest tiles that fit. */
INLINE void tile_row(const Product *p, int token, Prefetch prefetch, int tokens, NumberType type) {
    int panel = 0;
    UNROLLED (narrower, TILE_PANELS) {
        int panels = TILE_PANELS - narrower;
        if (!tile_fits(tokens, panels)) continue;
        for (; panel + panels <= p->n_panels; panel += panels)
            tile(p, token, panel, prefetch, tokens, panels, type);
    }
}

INLINE void product_of(const Product *p, NumberType type) {
    int rows = divide_up(p->tokens, smaller(TILE_TOKENS, ACCUMULATORS / PANEL_VECS));
    Prefetch prefetch = {p->ahead, divide_up(p->column_bytes, rows)};
    for (int token = 0; rows > 0; rows--) {
        int tokens = divide_up(p->tokens - token, rows);
        UNROLLED (fewer, TILE_TOKENS)
            if (tokens == TILE_TOKENS - fewer)
                tile_row(p, token, prefetch, TILE_TOKENS - fewer, type);
        token += tokens;
        prefetch.start += prefetch.step * p->depth;
    }
}

static void product(const Product *p) {
    switch (p->type) {
    case FLOAT16: product_of(p, FLOAT16); break;
    case BFLOAT16: product_of(p, BFLOAT16); break;
    default: product_of(p, FLOAT32);
    }
}
