"""The time that a training step would take if it were only its matrix products, at full speed."""

import math
import re
from typing import Any

import numpy as np

from benchmarks.measurement import time_calls

# In HLO text: the shape of a product's result, that of its left operand, and the contracted axes.
DOT_PATTERN = re.compile(r"\[([\d,]*)\]\S* dot\(\w+\[([\d,]*)\].*lhs_contracting_dims=\{([\d,]*)\}")


def count_step_flops(trainer: Any) -> int:
    """Counts the additions and multiplications of all products in the training step's HLO."""
    from tfreq.training.trainer import Progress

    batch, _ = next(trainer.iterate_batches(Progress(0)))
    program = trainer.train_step.compiled_function.experimental_get_compiler_ir(batch)(stage="hlo")
    flop_count = 0
    for product in DOT_PATTERN.findall(program):
        result_shape, left_shape, contracted_axes = map(_parse_integers, product)
        contracted_size = math.prod(left_shape[axis] for axis in contracted_axes)
        flop_count += 2 * math.prod(result_shape) * contracted_size
    return flop_count


def measure_peak_flops(size: int = 2048) -> float:
    """Measures the operations a second of one large float32 matrix product on all cores."""
    matrix = np.ones((size, size), "float32")
    return 2 * size**3 / min(time_calls(lambda: matrix @ matrix, min_seconds=1))


def _parse_integers(text: str) -> list[int]:
    """Parses a comma-separated list of integers, which may be empty."""
    return [int(digits) for digits in text.split(",") if digits]
