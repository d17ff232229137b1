#pragma once
#include "../native/formats.h"

/* Rearrange rows of GGUF blocks as codes.h draws them. No weight changes. */
void pack_gguf_blocks(const Matrix *matrix, char *panel, SourceRows rows, int first, int count);
