"""The Python function that trains a model."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfreq.features.components import get_class_name
from tfreq.models.registry import ModelReference
from tfreq.workflows.options import Path, Table, build_config, get_frame, get_path
from tfreq.workflows.run_context import create_run_context
from tfreq.workflows.training_run import run_training


def fit(
    data: Table,
    config: Path,
    out: Path,
    *,
    model: ModelReference | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    columns: Mapping[str, str | None] | None = None,
    where: str | None = None,
    target: str | None = None,
    value: str | None = None,
    horizon: str | None = None,
    bindings: Sequence[str] = (),
    init_from: Path | None = None,
    negatives_from: Path | None = None,
    refit: bool | None = None,
    export: bool | None = None,
    ranking_features: Sequence[str | type] = (),
    candidate_generators: Sequence[str | type] = (),
    strategy: tf.distribute.Strategy | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Trains a model, tests it and exports it, as `python -m tfreq.train` does.

    The result is the content of the run's `metrics.json`. If a run was interrupted, the same call
    resumes it.

    Args:
        data: The log, as a path or as a pandas, Polars or Arrow table, or a directory of prepared
            data. None means the config's own dataset.
        config: A gin file, or the name of a shipped one, such as `"next_item"` or `"click"`.
        out: The run directory to write.
        model: Another model than the config's, by its name or as a class of your own.
        epochs: The maximum number of epochs.
        seed: The seed of all random numbers.
        columns: Which column has which role, such as `{"user": "CustomerID"}`.
        where: A condition that rows must meet, such as `"quantity > 0"`.
        target: A condition that selects the rows to predict, such as `"event = 'purchase'"`. All
            rows stay history.
        value: The column with each row's value, such as `"price"`. The model then ranks by
            expected value.
        horizon: A duration such as `"7d"`. A next-item model then predicts the targets within this
            time after a request, and not only the next one.
        bindings: Settings to change, such as `["Training.batch_size = 512"]`.
        init_from: A finished run whose weights and ids this run starts from.
        negatives_from: A next-item run whose candidates a click model learns to rank.
        refit: Whether the model goes on to train on the held-out rows before it is exported. By
            default it does, except under the papers' configs.
        export: Whether the run writes a SavedModel. By default it does. A run without one can still
            be loaded and exported later.
        ranking_features: Your own ranking features for a next-item model's reranker, as classes or
            as names such as `"my_module.MyFeature"`.
        candidate_generators: Your own candidate generators, in the same way.
        strategy: A `tf.distribute` strategy. By default, the hosts of `TF_CONFIG` train together,
            or else all local GPUs.
        quiet: Whether to print nothing.
    """
    feature_classes = [get_class_name(feature) for feature in ranking_features]
    generator_classes = [get_class_name(generator) for generator in candidate_generators]
    settings = build_config(
        data,
        config,
        {
            "Run.init_from": get_path(init_from),
            "Run.negatives_from": get_path(negatives_from),
            "Run.refit": refit,
            "Run.export": export,
            "NextItem.ranking_features": feature_classes or None,
            "NextItem.candidate_generators": generator_classes or None,
        },
        columns=columns,
        where=where,
        target=target,
        value=value,
        horizon=horizon,
        bindings=bindings,
        model=model,
        epochs=epochs,
        seed=seed,
    )
    return run_training(create_run_context(settings, out, strategy, quiet), get_frame(data))
