/* The one table of weight formats: how much room each takes. Their kernels are in kernels.h.
 *
 * A panel is a run of groups of columns. A group holds PANEL headers, one for each row, and then
 * its weights. Floats have no header, and a group of one column. */
#pragma once
#include "sizes.h"

typedef struct {
    NumberType number; /* of the floats, or of the scales */
    int header_bytes, weight_bits;
} FormatLayout;

static const FormatLayout format_layouts[N_WEIGHT_FORMATS] = {
    [W_F32] = {.number = FLOAT32, .weight_bits = 32},
    [W_F16] = {.number = FLOAT16, .weight_bits = 16},
    [W_BF16] = {.number = BFLOAT16, .weight_bits = 16},
    [W_INT8_F32] = {.number = FLOAT32, .header_bytes = 4, .weight_bits = 8},
    [W_INT8_F16] = {.number = FLOAT16, .header_bytes = 2, .weight_bits = 8},
    [W_INT8_OWN] = {.number = BFLOAT16, .header_bytes = 2, .weight_bits = 8},
};

/* Products advance by one group at a time. */
static inline int matrix_depth(const Matrix *m) { return divide_up(m->columns, m->group); }

static inline size_t group_bytes(const Matrix *m) {
    const FormatLayout *layout = &format_layouts[m->format];
    return PANEL * (layout->header_bytes + (size_t)m->group * layout->weight_bits / 8);
}

static inline size_t panel_bytes(const Matrix *m) { return matrix_depth(m) * group_bytes(m); }

static inline char *panel_at(const Matrix *m, int panel) {
    return m->panels + panel * panel_bytes(m);
}
