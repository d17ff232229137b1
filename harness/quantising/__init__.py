"""Rounding a model to GGUF's 4-bit formats, guided by what its matrices are given."""
