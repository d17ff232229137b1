/* The int8 matrix product, for any instruction set. A group's dot product is exact in integers.
 * Groups are scaled and added in column order, so the shape of the tile cannot change a bit. */
#pragma once
#include "../native/tiling.h"
#include "encoding.h"

INLINE void tile_of_groups(const Product *p, int token, int panel, Prefetch prefetch, int tokens,
                           int panels, NumberType type, int quads) {
    float *out = p->out + token * p->out_stride + panel * PANEL;
    const uint32_t *x = (const uint32_t *)p->x + token * p->x_stride;
    const char *column = p->panels + panel * p->panel_bytes;
    const size_t x_stride = p->x_stride, panel_bytes = p->panel_bytes;
    const int quad_step = divide_up(prefetch.step, quads);
    /* Unrolling helps a tile that is bound by arithmetic, and slows one that is bound by memory. */
    const int unrolled = tokens > 2 && type == BFLOAT16 ? OWN_GROUP / 4 : 1;
    uintptr_t next = (uintptr_t)column + prefetch.start;

    vec sums[TILE_TOKENS][TILE_PANELS * PANEL_VECS];
    UNROLLED (t, tokens)
        UNROLLED (v, panels * PANEL_VECS)
            sums[t][v] = p->resume ? vec_load(out + t * p->out_stride + v * LANES) : vec_all(0);

    for (int group = 0; group < p->depth; group++) {
        const uint32_t *header = x;
        const char *scales = column;
        uvec dots[TILE_TOKENS][TILE_PANELS * PANEL_VECS];
        UNROLLED (t, tokens)
            UNROLLED (v, panels * PANEL_VECS) dots[t][v] = (uvec){0} + header[t * x_stride + 1];
        x += HEADER_WORDS;
        column += PANEL * number_bytes(type);

        ROLLED (turn, quads / unrolled)
            UNROLLED (k, unrolled) {
                UNROLLED (i, panels) prefetch_line(next + i * panel_bytes, tokens == 1);
                UNROLLED (i, panels)
                    UNROLLED (part, PARTS) {
                        uvec weights[PANEL_VECS];
                        UNROLLED (v, PANEL_VECS)
                            weights[v] = weight_part(
                                (uvec)vec_widen(column + i * panel_bytes, v, FLOAT32), part);
                        UNROLLED (t, tokens) {
                            uvec input = (uvec){0} + x[t * x_stride + part];
                            uvec *dot = &dots[t][i * PANEL_VECS];
                            UNROLLED (v, PANEL_VECS) dot[v] = add_dot(dot[v], weights[v], input);
                        }
                    }
                x += PARTS;
                column += 4 * PANEL;
                next += quad_step;
            }

        UNROLLED (v, panels * PANEL_VECS) {
            vec scale = vec_widen(scales + v / PANEL_VECS * panel_bytes, v % PANEL_VECS, type);
            UNROLLED (t, tokens)
                sums[t][v] = vec_fma(__builtin_convertvector((ivec)dots[t][v], vec),
                                     scale * float_of(header[t * x_stride]), sums[t][v]);
        }
    }

    UNROLLED (t, tokens)
        UNROLLED (v, panels * PANEL_VECS)
            vec_store(out + t * p->out_stride + v * LANES, sums[t][v]);
}

/* With the usual group size as a constant, the inner loop's addresses fit in registers. */
INLINE void tile(const Product *p, int token, int panel, Prefetch prefetch, int tokens, int panels,
                 NumberType type) {
    if (type == BFLOAT16 || p->group == OWN_GROUP)
        tile_of_groups(p, token, panel, prefetch, tokens, panels, type, OWN_GROUP / 4);
    else
        tile_of_groups(p, token, panel, prefetch, tokens, panels, type, p->group / 4);
}

#define INT8_KERNELS {product, unpack_row, pack_row, quantize_row, quantize, group_words}
