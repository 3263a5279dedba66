"""The step LoadCheck: an export must serve, and must predict as the trained model does."""

import itertools
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tfx.components.util.model_utils import is_model_blessed
from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types.standard_artifacts import (
    Examples,
    InfraBlessing,
    Model,
    ModelBlessing,
    ModelEvaluation,
)
from tfx.utils import path_utils

from tfreq.config import parse_config
from tfreq.data.inputs import EXAMPLES
from tfreq.errors import TfreqError
from tfreq.evaluation.registry import get_evaluation_class
from tfreq.retrieval.brute_force import MAX_K
from tfreq.serving import saved_model
from tfreq.serving.limits import MAX_PAIRS
from tfreq.serving.signature_runner import SignatureRunner
from tfreq.utils import storage
from tfx_pipeline.funnel_options import FunnelOptions
from tfx_pipeline.model_registry import get_run_directory
from tfx_pipeline.summary import OVERALL_SLICE, read_tfma_metrics

# This many examples fit into one request, even with the maximum number of candidates.
EXAMPLE_COUNT = MAX_PAIRS // MAX_K
# The fraction of the served items that the trained model must list too. IVF search misses some.
MIN_ITEM_OVERLAP = 0.8
METRIC_TOLERANCE = 0.002
SCORE_TOLERANCE = 1e-3

type Predictions = Mapping[str, np.ndarray]


@component
def LoadCheck(
    model: InputArtifact[Model],
    examples: InputArtifact[Examples],
    evaluation: InputArtifact[ModelEvaluation],
    gate: InputArtifact[ModelBlessing],
    blessing: OutputArtifact[InfraBlessing],
    funnel_options: Parameter[str],
) -> None:
    """TFX step that checks that the exported `model` serves and agrees with the trained model.

    It compares TFMA's metrics with those of training, and the export's predictions for some
    `examples` with the model's. A difference raises `TfreqError`. It does nothing unless `gate` has
    blessed the model.
    """
    if not is_model_blessed(gate):
        return
    directory = get_run_directory(model.uri)
    task_class = parse_config(directory.read_config(), may_import=True).task
    check_metrics(
        served_metrics=read_tfma_metrics(evaluation.uri)[OVERALL_SLICE, False],
        training_metrics=storage.read_json(directory.metrics_path)["test"],
        relative_tolerance=get_evaluation_class(task_class).relative_tolerance / 2,
    )
    paths = sorted(tf.io.gfile.glob(storage.join(examples.uri, "Split-eval", "*")))
    records = tf.data.TFRecordDataset(paths, "GZIP").as_numpy_iterator()
    check_export(
        path_utils.serving_model_dir(model.uri),
        FunnelOptions.from_json(funnel_options).load_served_model(directory),
        list(itertools.islice(records, EXAMPLE_COUNT)),
    )
    blessing.set_int_custom_property("blessed", 1)


def check_metrics(
    served_metrics: Mapping[str, float | None],
    training_metrics: Mapping[str, float | None],
    relative_tolerance: float,
) -> None:
    """Raises `TfreqError` if a test metric of the export differs from that computed in training.

    The allowed difference is the larger of `METRIC_TOLERANCE` and `relative_tolerance` times the
    training value. Metrics that only one side has, or that were undefined in training, are skipped.
    """
    for name in served_metrics.keys() & training_metrics.keys():
        actual = served_metrics[name] or 0.0
        expected = training_metrics[name]
        if expected is None:
            continue
        if abs(actual - expected) > max(METRIC_TOLERANCE, relative_tolerance * expected):
            raise TfreqError(
                f"The export disagrees with the trained model, so it was not pushed: its {name} is "
                f"{actual:.4f}, and the model's is {expected:.4f}."
            )


def check_export(
    export_directory: str, trained_model: SignatureRunner, examples: list[bytes]
) -> None:
    """Raises `TfreqError` unless the SavedModel loads and predicts as `trained_model` does.

    Both score the serialized `examples`. The scores must agree within `SCORE_TOLERANCE`, and if
    they recommend items, at least the fraction `MIN_ITEM_OVERLAP` must be the same.
    """
    served_predictions = _predict_in_subprocess(export_directory, examples)
    if not _are_predictions_consistent(served_predictions, trained_model.run_examples(examples)):
        raise TfreqError(
            f"The export in {export_directory} disagrees with the trained model on held-out "
            "requests, so it was not pushed."
        )


def _predict_in_subprocess(export_directory: str, examples: list[bytes]) -> Predictions:
    """Returns the SavedModel's outputs for `examples`, from a process that does not import tfreq.

    That process first replays the export's warm-up requests. Its failure raises `TfreqError`.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        examples_path = f"{temporary_directory}/{EXAMPLES.name}"
        predictions_path = f"{temporary_directory}/predictions.npz"
        with tf.io.TFRecordWriter(examples_path) as writer:
            for example in examples:
                writer.write(example)
        command = [
            sys.executable,
            "-P",  # keeps the script's own directory off the import path
            str(Path(__file__).with_name("replay_requests.py")),
            export_directory,
            storage.join(export_directory, saved_model.WARM_UP_PATH),
            examples_path,
            predictions_path,
        ]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise TfreqError(
                f"The model in {export_directory} does not serve, so it was not pushed:\n"
                f"{result.stderr.strip()[-1000:]}"
            )
        return dict(np.load(predictions_path))


def _are_predictions_consistent(served: Predictions, expected: Predictions) -> bool:
    """Returns whether the `served` outputs match the `expected` ones in names, shapes and values.

    Scores must agree within `SCORE_TOLERANCE`. Where the outputs are item lists, at least
    `MIN_ITEM_OVERLAP` of the served items must be expected, and only their scores are compared.
    """
    served_shapes = {name: values.shape for name, values in served.items()}
    if served_shapes != {name: values.shape for name, values in expected.items()}:
        return False
    served_indices: Any = ...
    expected_indices: Any = ...
    if "items" in expected:
        served_items = np.char.decode(served["items"], "utf-8")
        is_match = served_items[:, :, None] == expected["items"][:, None]
        if is_match.any(axis=2).mean() < MIN_ITEM_OVERLAP:
            return False
        rows, served_columns, expected_columns = np.nonzero(is_match)
        served_indices = (rows, served_columns)
        expected_indices = (rows, expected_columns)
    return all(
        np.allclose(
            served[name][served_indices], expected[name][expected_indices], atol=SCORE_TOLERANCE
        )
        for name in expected.keys() - {"items"}
    )
