/* Small arithmetic on sizes. */
#pragma once
#include "api.h"

static inline int smaller(int a, int b) { return a < b ? a : b; }
static inline int larger(int a, int b) { return a > b ? a : b; }
static inline int divide_up(int count, int unit) { return (count + unit - 1) / unit; }

/* Vectors are padded with zeros to whole panels, so that no kernel has a tail to handle. */
static inline size_t padded(int count) { return (size_t)divide_up(count, PANEL) * PANEL; }

static inline size_t number_bytes(NumberType type) { return type == FLOAT32 ? 4 : 2; }
