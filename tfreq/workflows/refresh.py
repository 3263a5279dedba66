"""Updates trained models from a newer log or a newer item table, without any training."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfreq.artifacts.trained_model import TrainedModel
from tfreq.data.examples.item_tables import ItemTable
from tfreq.data.examples.schema import Schema
from tfreq.data.features import Scope
from tfreq.data.readers.loading import materialize_frame
from tfreq.data.readers.source import Source
from tfreq.data.times import format_time
from tfreq.errors import TfreqError
from tfreq.features.item_statistics import ItemStatistics
from tfreq.features.item_values import estimate_item_values
from tfreq.models import ClickModel
from tfreq.tasks.click.values import get_item_values
from tfreq.training.model_building import resize_model, resize_model_for_schema
from tfreq.training.second_stage import refresh_statistics
from tfreq.utils.console import Console
from tfreq.utils.ids import NUM_RESERVED_IDS
from tfreq.workflows.finished_run import FinishedRun
from tfreq.workflows.options import Table


def refresh_counts(runs: Sequence[FinishedRun], console: Console) -> list[TrainedModel]:
    """Returns each run's model, with its item statistics recomputed if the run has a new log.

    They are the reranker's popularity and co-visitation, or a click model's impression and click
    counts. It raises `TfreqError` if no model with a new log has such statistics, or if that log
    ends before the data that they were computed from.
    """
    runs_with_data = [run for run in runs if run.has_new_data]
    if runs_with_data and not any(run.trained.has_counts for run in runs_with_data):
        raise TfreqError(
            "The model has neither a reranker nor count features, so --data changes nothing."
        )
    return [
        _refresh_run_counts(run, console)
        if run.has_new_data and run.trained.has_counts
        else run.trained
        for run in runs
    ]


def _refresh_run_counts(run: FinishedRun, console: Console) -> TrainedModel:
    """Returns the model of `run` with its item statistics recomputed from all of its new log.

    They are popularity and co-visitation, or impression and click counts and item values. No weight
    is trained. A log that ends before the data of the current statistics raises `TfreqError`.
    """
    trained = run.trained
    config = run.config
    optional_scopes: tuple[Scope, ...] = ("user",)
    if not (trained.reranker_state and trained.reranker_state.features.spec.event_types):
        optional_scopes += ("event",)
    # Unlike count features, a reranker counts nothing by request feature.
    if trained.reranker_state:
        optional_scopes += ("request",)
    log = run.read_log(optional_scopes)
    dataset = config.data.prepare_recount(log, config.task.clicks_only, trained.schema)
    counted_until = trained.rows.end_time
    log_end = dataset.trained_rows.end_time
    if counted_until is not None and (log_end is None or log_end < counted_until):
        raise TfreqError(
            f"The model's counts reach to {format_time(counted_until)}, and this log has no row "
            "as new as that. Pass a log that includes the newest events."
        )
    task = config.task(dataset, config.task_settings, trained.exclude_seen)
    model, reranker_state = refresh_statistics(task, trained.model, trained.reranker_state)
    if trained.has_click_values:
        values = estimate_item_values(ItemStatistics(dataset))
        model = _replace_item_values(model, dataset.schema, values)
    period = f", until {format_time(log_end)}" if log_end else ""
    console.log_info(f"Counted {len(log):,} rows{period}")
    return dataclasses.replace(
        trained,
        model=model,
        schema=dataset.schema,
        rows=dataset.trained_rows,
        reranker_state=reranker_state,
    )


def _replace_item_values(model: ClickModel, schema: Schema, values: np.ndarray) -> ClickModel:
    """Returns a copy of `model` that stores `values`, one for each item index of `schema`."""
    model_copy = resize_model(model, schema, {"num_item_values": len(values)})
    model_copy.item_values.set_values(values)
    return model_copy


def apply_item_table(
    models: Sequence[TrainedModel],
    sources: Sequence[Source],
    items: Table,
    is_complete: bool,
    console: Console,
) -> list[TrainedModel]:
    """Returns `models` with the items and the attributes of the item table `items`.

    Args:
        models: One model, or the retriever and the ranker of a two-stage recommender.
        sources: How each model's files are read.
        items: A path or a table.
        is_complete: Whether items that the table does not list are withdrawn: never recommended.
        console: Prints how many items are new and withdrawn.
    """
    with materialize_frame(items, "items") as path:
        tables = [
            ItemTable.read(model.schema, source, path)
            for model, source in zip(models, sources, strict=True)
        ]
        if not is_complete and not any(table.columns for table in tables):
            raise TfreqError(
                f"{path} has none of the model's item attributes, which are: "
                f"{_format_attribute_columns(models)}."
            )
    updated_models = [
        _apply_item_table_to_model(model, table, is_complete)
        for model, table in zip(models, tables, strict=True)
    ]
    console.log_info(_describe_catalog_changes(models[0], updated_models[0]))
    return updated_models


def _format_attribute_columns(models: Sequence[TrainedModel]) -> str:
    """Joins the distinct column names of the item attributes of `models`, or returns `none`."""
    features = [
        vocabulary.feature for model in models for vocabulary in model.schema.get_encoders("item")
    ]
    columns = dict.fromkeys(feature.column or feature.name for feature in features)
    return ", ".join(columns) or "none"


def _apply_item_table_to_model(
    trained: TrainedModel, table: ItemTable, is_complete: bool
) -> TrainedModel:
    """Returns `trained` with the new items and the attributes of the item table `table`.

    The network's per-item tables are resized, and a click model takes any item values from `table`.
    With `is_complete`, unlisted items are no longer recommended.
    """
    schema = table.apply_to_schema(trained.schema)
    model = resize_model_for_schema(trained.model, trained.task, schema)
    if trained.has_click_values:
        model = _replace_item_values(model, schema, get_item_values(model, schema.catalog))
    return dataclasses.replace(
        trained,
        schema=schema,
        model=model,
        availability=table.build_availability(schema, is_complete),
    )


def _describe_catalog_changes(original: TrainedModel, updated: TrainedModel) -> str:
    """Returns a console line that counts the withdrawn and the new items of the model `updated`.

    A withdrawn item is no longer recommended. `original` is the same model before the item table
    was applied.

    Raises:
        TfreqError: If the updated model could recommend no item.
    """
    assert updated.availability
    original_size = original.schema.catalog.size
    catalog = updated.schema.catalog
    is_available = updated.availability.is_available
    withdrawn_count = np.sum(~is_available[NUM_RESERVED_IDS:original_size])
    new_count = catalog.size - original_size
    line = f"The item table withdraws {withdrawn_count:,} items, and has {new_count:,} new ones"
    if not updated.task.retrieves:
        return line
    if not (catalog.is_recommendable & is_available).any():
        raise TfreqError(
            "The item table lists no item that the model can recommend, so all would be withdrawn. "
            "Check its column of ids."
        )
    return f"{line}, of which {catalog.is_recommendable[original_size:].sum():,} can be recommended"
