/* The int8 matmul, for any instruction set. A group's dot product is exact in integers.
 * Groups are scaled and added in column order, so the shape of the tile cannot change a bit.
 *
 * One group of 32 columns. A quad is four bytes of one row, and fills one lane:
 *
 *   weights   | 16 scales | quad 0 of rows 0..15 | quad 1 of rows 0..15 | ... | quad 7 |
 *   an input  | scale | bias | quad 0 | quad 1 | ... | quad 7 |
 *
 * A tile of 2 tokens by 2 panels, at quad j:
 *
 *                             panel 0            panel 1
 *          quad j         [ rows 0..15 ]     [ rows 16..31 ]    loaded once
 *
 *   token 0's quad j ->   [ dots[0][0] ]     [ dots[0][1]  ]    int32: each lane adds four
 *   token 1's quad j ->   [ dots[1][0] ]     [ dots[1][1]  ]    products, from the bias up
 *
 * After the last quad, sums += dots * (the row's scale * the token's scale), in float32. */
#pragma once
#include "../native/tiling.h"
#include "encoding.h"

#if defined(__clang__)
enum { UNROLLED_QUADS = 2 }; /* with more, it loads their weights first and spills them */
#else
enum { UNROLLED_QUADS = 4 };
#endif

INLINE void tile_of_groups(const Matmul *p, int token, int panel, Prefetch prefetch, int tokens,
                           int panels, WeightFormat format, bool usual) {
    const int quads = usual ? OWN_GROUP / 4 : p->group / 4;
    const NumberType type = format_layouts[format].number; /* of the scales */
    float *out = p->out + token * p->out_stride + panel * PANEL;
    const uint32_t *x = (const uint32_t *)p->x + token * p->x_stride;
    const char *column = p->panels + panel * p->panel_bytes;
    const size_t x_stride = p->x_stride, panel_bytes = p->panel_bytes;
    const int quad_step = ceil_div(prefetch.step, quads);
    /* Unrolling helps a tile that is bound by arithmetic, and slows one that is bound by memory.
     * Float32 scales seldom come with the usual group, so they are not worth the code. */
    const bool unrolls = UNROLLS_TILES && tokens > 1 && usual && format != W_INT8_F32;
    const int unrolled = unrolls ? UNROLLED_QUADS : 1;
    uintptr_t next = (uintptr_t)column + prefetch.start;

    vec sums[TILE_TOKENS][TILE_PANELS * PANEL_VECS];
    UNROLLED (t, tokens)
        UNROLLED (v, panels * PANEL_VECS)
            sums[t][v] =
                p->accumulate ? vec_load(out + t * p->out_stride + v * LANES) : vec_splat(0);

    for (int group = 0; group < p->depth; group++) {
        const uint32_t *inputs[TILE_TOKENS];
        UNROLLED (t, tokens) inputs[t] = token_input(x, t, x_stride);
        const char *scales = column;
        uvec dots[TILE_TOKENS][TILE_PANELS * PANEL_VECS];
        UNROLLED (t, tokens)
            UNROLLED (v, panels * PANEL_VECS) dots[t][v] = (uvec){0} + inputs[t][1];
        x += group_words(4 * quads);
        column += PANEL * number_bytes(type);

        ROLLED (turn, quads / unrolled)
            UNROLLED (k, unrolled) {
                const int word = HEADER_WORDS + (turn * unrolled + k) * PARTS;
                UNROLLED (i, panels) prefetch_line(next + i * panel_bytes, true);
                UNROLLED (i, panels)
                    UNROLLED (part, PARTS) {
                        uvec weights[PANEL_VECS];
                        UNROLLED (v, PANEL_VECS)
                            weights[v] = weight_part(
                                (uvec)vec_load_as_f32(column + i * panel_bytes, v, FLOAT32), part);
                        UNROLLED (t, tokens) {
                            uvec input = (uvec){0} + inputs[t][word + part];
                            uvec *dot = &dots[t][i * PANEL_VECS];
                            UNROLLED (v, PANEL_VECS) dot[v] = add_dot(dot[v], weights[v], input);
                        }
                    }
                column += 4 * PANEL;
                next += quad_step;
            }

        UNROLLED (v, panels * PANEL_VECS) {
            vec scale =
                vec_load_as_f32(scales + v / PANEL_VECS * panel_bytes, v % PANEL_VECS, type);
            UNROLLED (t, tokens)
                sums[t][v] = vec_fma(__builtin_convertvector((ivec)dots[t][v], vec),
                                     scale * float_of(inputs[t][0]), sums[t][v]);
        }
    }

    UNROLLED (t, tokens)
        UNROLLED (v, panels * PANEL_VECS)
            vec_store(out + t * p->out_stride + v * LANES, sums[t][v]);
}

/* With the usual group size (`usual`) as a constant, the inner loop's addresses fit in registers.
 */
INLINE void tile(const Matmul *p, int token, int panel, Prefetch prefetch, int tokens, int panels,
                 WeightFormat format) {
    if (format == W_INT8_OWN || p->group == OWN_GROUP)
        tile_of_groups(p, token, panel, prefetch, tokens, panels, format, true);
    else
        tile_of_groups(p, token, panel, prefetch, tokens, panels, format, false);
}

DEFINE_MATMUL(matmul_int8_f32, W_INT8_F32)
DEFINE_MATMUL(matmul_int8_f16, W_INT8_F16)
DEFINE_MATMUL(matmul_int8_own, W_INT8_OWN)
