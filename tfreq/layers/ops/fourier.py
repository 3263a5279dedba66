"""The real Fourier transform and circular filters, by the backend's FFT or by real matrices.

A spectrum is one real tensor whose last axis holds the real parts and then the imaginary parts.
Both methods give equal results. Matrices are faster for short sequences, and are the only method
that converts to ONNX. For a long sequence they are the two stages of `cooley_tukey`.
"""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import keras
import numpy as np
from keras import ops

from tfreq.layers.ops import cooley_tukey
from tfreq.layers.ops.masking import Tensor

type Method = Literal["auto", "fft", "matrix"]

# Up to this length, one DFT matrix is faster than an FFT.
MAX_DFT_MATRIX_LENGTH = 200
# Up to this length, one convolution matrix is faster than filtering through an FFT.
MAX_CONVOLUTION_MATRIX_LENGTH = 100

_method: contextvars.ContextVar[Method] = contextvars.ContextVar("method", default="auto")


@contextlib.contextmanager
def force_method(method: Method) -> Iterator[None]:
    """Context manager that selects the implementation of the Fourier transforms in its block.

    `method` is "fft" for the backend's FFT, "matrix" for matrix products, which convert to ONNX, or
    "auto" to choose by length and device. It applies to transforms that run or are traced there.
    """
    token = _method.set(method)
    try:
        yield
    finally:
        _method.reset(token)


def count_bins(length: int) -> int:
    """Returns the number of frequency bins of a real signal with `length` samples."""
    return length // 2 + 1


def compute_rfft(signal: Tensor, length: int, orthonormal: bool = False) -> Tensor:
    """Computes the discrete Fourier transform of a real `signal` `[..., length]`.

    The result is `[..., 2 * num_bins]`: the real parts, then the imaginary parts. With
    `orthonormal`, it is divided by `sqrt(length)`.
    """
    scale = 1 / math.sqrt(length) if orthonormal else 1.0
    if _uses_backend_fft(length):
        real_and_imaginary = ops.rfft(ops.cast(signal, "float32"), fft_length=length)
        return ops.cast(scale * ops.concatenate(real_and_imaginary, axis=-1), signal.dtype)
    if length <= MAX_DFT_MATRIX_LENGTH:
        return _multiply_by_matrix(signal, scale * _build_dft_matrix(length))
    return scale * _apply_along_last_axis(cooley_tukey.apply_transform, signal, length)


def compute_irfft(spectrum: Tensor, length: int, orthonormal: bool = False) -> Tensor:
    """Computes the inverse real Fourier transform of `spectrum`, as a signal `[..., length]`.

    `spectrum` is `[..., 2 * num_bins]`: the real parts, then the imaginary parts. With
    `orthonormal`, the result is multiplied by `sqrt(length)`.
    """
    scale = math.sqrt(length) if orthonormal else 1.0
    if _uses_backend_fft(length):
        real_and_imaginary = tuple(ops.split(ops.cast(spectrum, "float32"), 2, axis=-1))
        return ops.cast(scale * ops.irfft(real_and_imaginary, fft_length=length), spectrum.dtype)
    bin_weights = _compute_inverse_bin_weights(length)
    if length <= MAX_DFT_MATRIX_LENGTH:
        return _multiply_by_matrix(spectrum, (_build_dft_matrix(length) * bin_weights * scale).T)
    weighted = spectrum * ops.cast(bin_weights * scale, spectrum.dtype)
    return _apply_along_last_axis(cooley_tukey.apply_transposed_transform, weighted, length)


def multiply_spectra(left: Tensor, right: Tensor, axis: int = -1) -> Tensor:
    """Returns the elementwise complex product of two spectra.

    Along `axis`, each of them and the result hold the real parts, then the imaginary parts.
    """
    left_real, left_imaginary = ops.split(left, 2, axis)
    right_real, right_imaginary = ops.split(right, 2, axis)
    real = left_real * right_real - left_imaginary * right_imaginary
    imaginary = left_real * right_imaginary + left_imaginary * right_real
    return ops.concatenate([real, imaginary], axis)


def compute_amplitude(spectrum: Tensor) -> Tensor:
    """Computes the magnitude of each frequency bin of `spectrum`, `[..., num_bins]` in float32.

    The last axis of `spectrum` holds the real parts, then the imaginary parts. The result is at
    least 1e-9, so that its gradient at 0 is 0.
    """
    real, imaginary = ops.split(ops.cast(spectrum, "float32"), 2, axis=-1)
    return ops.sqrt(ops.maximum(real * real + imaginary * imaginary, 1e-18))


def create_band_response(band: Sequence[float], period: int) -> np.ndarray:
    """Returns the frequency response of an ideal band-pass filter with the FFT length `period`.

    The gain is 1 for the bins `band[0] <= k < band[1]`, and otherwise 0. The shape is
    `[1, 2 * num_bins]`: the real parts, then the imaginary parts.
    """
    start_bin, stop_bin = map(math.ceil, band)
    real_and_imaginary = np.zeros((2, count_bins(period)), dtype="float32")
    real_and_imaginary[0, start_bin:stop_bin] = 1
    return real_and_imaginary.reshape(1, -1)


def filter_sequence(sequence: Tensor, response: Tensor, period: int) -> Tensor:
    """Computes `irfft(response * rfft(sequence))` along the time axis.

    The filter is a circular convolution, so the offset of the sequence within the period has no
    effect on the result.

    Args:
        sequence: `[B, L, D]`, with L <= `period`.
        response: The frequency response `[D, 2 * num_bins]`, or `[1, 2 * num_bins]` for one that
            all channels share.
        period: The length of the transform.

    Returns:
        The filtered sequence `[B, L, D]`.
    """
    length, width = ops.shape(sequence)[1:]
    max_length = sequence.shape[1] or period
    uses_backend_fft = _uses_backend_fft(period)
    if max_length <= MAX_CONVOLUTION_MATRIX_LENGTH and not uses_backend_fft:
        matrix = build_convolution_matrix(response, period, max_length)[:length, :length]
        if response.shape[0] == 1:
            return ops.einsum("ts,bsd->btd", matrix[:, :, 0], sequence)
        return ops.einsum("tsd,bsd->btd", matrix, sequence)

    padded = ops.pad(sequence, [(0, 0), (0, period - length), (0, 0)])
    padded = ops.reshape(padded, (-1, period, width))  # The FFT needs a static length.
    if uses_backend_fft:
        return _filter_with_backend_fft(padded, response, period)[:, :length]
    return _filter_with_cooley_tukey(padded, response, period)[:, :length]


def compute_impulse_response(response: Tensor, period: int) -> Tensor:
    """Converts the frequency response `response` to the filter's time-domain kernel.

    `period` is the FFT length. Row k of the result `[period, channels]` is the weight of the input
    k steps back.
    """
    return ops.transpose(compute_irfft(response, period))


def build_convolution_matrix(response: Tensor, period: int, length: int) -> Tensor:
    """Builds the matrix that applies the frequency response `response` as a circular convolution.

    `period` is the FFT length. The result is `[length, length, channels]`, indexed by output
    position and then input position.
    """
    positions = np.arange(length, dtype="int32")
    lags = (positions[:, None] - positions) % period
    return ops.take(compute_impulse_response(response, period), lags, axis=0)


def _filter_with_backend_fft(sequence: Tensor, response: Tensor, period: int) -> Tensor:
    """Computes `irfft(response * rfft(sequence))` along time, with the Keras backend's FFT.

    `sequence` and the result are `[batch, period, width]`, where `period` is the FFT length.
    """
    spectrum = compute_rfft(ops.transpose(sequence, (0, 2, 1)), period)
    filtered = compute_irfft(multiply_spectra(spectrum, response), period)
    return ops.transpose(filtered, (0, 2, 1))


def _filter_with_cooley_tukey(sequence: Tensor, response: Tensor, period: int) -> Tensor:
    """Computes `irfft(response * rfft(sequence))` along time, by Cooley-Tukey matrix products.

    `sequence` and the result are `[batch, period, width]`, where `period` is the FFT length.
    Internally, time is the first axis, so the channels stay contiguous in memory.
    """
    width = ops.shape(sequence)[2]
    bin_weights = ops.cast(_compute_inverse_bin_weights(period), response.dtype)
    gains = ops.transpose(response * bin_weights)
    spectrum = cooley_tukey.apply_transform(ops.transpose(sequence, (1, 0, 2)), period)
    spectrum = ops.reshape(spectrum, (gains.shape[0], -1, width))
    spectrum = multiply_spectra(spectrum, gains[:, None], axis=0)
    filtered = cooley_tukey.apply_transposed_transform(spectrum, period)
    return ops.transpose(ops.reshape(filtered, (period, -1, width)), (1, 0, 2))


def _uses_backend_fft(length: int) -> bool:
    """Returns whether a transform of `length` samples uses the backend's FFT, not matrices.

    Unless `force_method` has chosen one, it does if `length` exceeds `MAX_DFT_MATRIX_LENGTH` and
    there is a GPU. A CPU never does by default: there, XLA's FFT waits for its own thread pool, so
    two concurrent FFTs can deadlock.
    """
    method = _method.get()
    if method != "auto":
        return method == "fft"
    if length <= MAX_DFT_MATRIX_LENGTH:
        return False
    return any("gpu" in device for device in keras.distribution.list_devices())


def _compute_inverse_bin_weights(length: int) -> np.ndarray:
    """Computes the factors `[2 * num_bins]` that turn the transposed real DFT into the inverse DFT.

    They are `1 / length` for the DC and Nyquist bins. Every other bin gets `2 / length`, because it
    also represents its conjugate.
    """
    is_dc_or_nyquist = 2 * np.arange(count_bins(length)) % length == 0
    return np.tile(np.where(is_dc_or_nyquist, 1, 2), 2) / length


def _apply_along_last_axis(
    transform: Callable[[Tensor, int], Tensor], inputs: Tensor, length: int
) -> Tensor:
    """Applies a `transform` that works on the first axis to the last axis of `inputs`.

    It is called as `transform(columns, length)`, where `length` is the Fourier transform's length,
    and each column is one vector of `inputs`. The result keeps the leading axes of `inputs`.
    """
    columns = ops.transpose(ops.reshape(inputs, (-1, inputs.shape[-1])))
    outputs = transform(columns, length)
    return ops.reshape(ops.transpose(outputs), (*ops.shape(inputs)[:-1], outputs.shape[0]))


def _build_dft_matrix(length: int) -> np.ndarray:
    """Builds the real matrix `[length, 2 * num_bins]` of the discrete Fourier transform."""
    angles = 2 * np.pi * np.outer(np.arange(length), np.arange(count_bins(length))) / length
    return np.concatenate([np.cos(angles), -np.sin(angles)], axis=1)


def _multiply_by_matrix(inputs: Tensor, matrix: np.ndarray) -> Tensor:
    """Multiplies the last axis of `inputs` by a constant `matrix`, as one 2D product."""
    flat_inputs = ops.reshape(inputs, (-1, len(matrix)))
    product = ops.matmul(flat_inputs, ops.cast(matrix.astype("float32"), inputs.dtype))
    return ops.reshape(product, (*ops.shape(inputs)[:-1], matrix.shape[1]))
