"""The real Fourier transform of a long first axis, as two products with small matrices.

This is the Cooley-Tukey factorization of a length L = m * n: transforms of length m, then of
length n, with the twiddle factors folded into the second stage. Each value costs 2 * (m + n)
multiplications instead of L.
"""

import math

import numpy as np
from keras import ops

from tfreq.layers.ops.masking import Tensor


def apply_transform(signal: Tensor, length: int) -> Tensor:
    """Computes the real Fourier transform of `signal` `[length, ...]` along its first axis.

    Returns:
        `[2 * num_bins, N]`: the real parts, then the imaginary parts. The other axes of `signal`
        are flattened into N.
    """
    m, n = _factorize_length(length)
    first_stage, second_stage = _build_stage_matrices(m, n)
    num_bins = length // 2 + 1
    num_padded_bins = m * (n // 2 + 1)

    partial = ops.matmul(ops.cast(first_stage, signal.dtype), ops.reshape(signal, (m, -1)))
    partial = ops.reshape(partial, (m, 2 * n, -1))
    spectrum = ops.matmul(ops.cast(second_stage, signal.dtype), partial)
    spectrum = ops.reshape(ops.transpose(spectrum, (1, 0, 2)), (2, num_padded_bins, -1))
    return ops.reshape(spectrum[:, :num_bins], (2 * num_bins, -1))


def apply_transposed_transform(spectrum: Tensor, length: int) -> Tensor:
    """Multiplies `spectrum` by the transpose of the real DFT matrix, in two Cooley-Tukey stages.

    `spectrum` is `[2 * num_bins, ...]`: the real parts, then the imaginary parts. The result is
    `[length, N]`, with the other axes flattened into N. The transpose equals the inverse DFT up to
    one factor for each bin, which the caller applies.
    """
    m, n = _factorize_length(length)
    first_stage, second_stage = _build_stage_matrices(m, n)
    first_transposed = ops.cast(first_stage.swapaxes(-1, -2), spectrum.dtype)
    second_transposed = ops.cast(second_stage.swapaxes(-1, -2), spectrum.dtype)
    num_bins = length // 2 + 1
    num_padded_bins = m * (n // 2 + 1)

    spectrum = ops.reshape(spectrum, (2, num_bins, -1))
    spectrum = ops.pad(spectrum, [(0, 0), (0, num_padded_bins - num_bins), (0, 0)])
    spectrum = ops.reshape(spectrum, (second_transposed.shape[2], m, -1))
    partial = ops.matmul(second_transposed, ops.transpose(spectrum, (1, 0, 2)))
    signal = ops.matmul(first_transposed, ops.reshape(partial, (2 * m, -1)))
    return ops.reshape(signal, (length, -1))


def _factorize_length(length: int) -> tuple[int, int]:
    """Returns the closest two factors `m <= n` of `length`.

    A prime gives `(1, length)`, which is correct but slow.
    """
    m = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    return m, length // m


def _build_stage_matrices(m: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Builds the two real matrices of a Cooley-Tukey Fourier transform of length `m * n`.

    The time index is `a * n + b`, and the frequency index is `j * m + k`. The first matrix,
    `[2 * m, m]`, sums over a. The second, `[m, 2 * (n // 2 + 1), 2 * n]`, includes the twiddle
    factors and sums over b.
    """
    k, j, b = np.ogrid[:m, : n // 2 + 1, :n]
    first = np.exp(-2j * np.pi * k * np.arange(m) / m)
    second = np.exp(-2j * np.pi * (j * m + k) * b / (m * n))
    first_stage = np.concatenate([first.real, first.imag], axis=1).reshape(2 * m, m)
    second_stage = np.block([[second.real, -second.imag], [second.imag, second.real]])
    return first_stage.astype("float32"), second_stage.astype("float32")
