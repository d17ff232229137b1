"""Timing backends and other programs side by side, once their answers have been checked."""
