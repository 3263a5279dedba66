"""Tensor functions without weights, written with `keras.ops` only."""
