"""Recomputes which rows a model was trained on, for a run that did not store their hashes."""

import dataclasses

from tfreq.artifacts.run_directory import RunDirectory
from tfreq.config import parse_config
from tfreq.data.examples.splitters import NoSplit
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.data.log import Split
from tfreq.data.readers.loading import load_log
from tfreq.errors import TfreqError


def restore_row_keys(rows: TrainedRows, run_directory: RunDirectory) -> TrainedRows:
    """Returns `rows`, the record of what a model has trained on, with any missing row hashes.

    Only a run in an old format whose log had no timestamps lacks them. They are then recomputed by
    reading and splitting that run's own log again.

    Raises:
        TfreqError: If that log is needed and cannot be read.
    """
    if rows.end_time is not None or rows.row_hashes is not None:
        return rows
    run_format = run_directory.read_format()
    if run_format.stores_row_keys:
        return rows
    config = parse_config(run_directory.read_config())
    config = config.override_settings(run_format.sampling_settings)
    try:
        log = load_log(config.source)
    except TfreqError as error:
        raise TfreqError(
            f"The run in {run_directory.path} has no times, so only its own log shows which rows "
            f"it was trained on. {error}"
        ) from None
    data_settings = config.data
    if rows.is_refit:
        data_settings = dataclasses.replace(data_settings, split=NoSplit(Split.TRAIN))
    dataset = data_settings.prepare_training(log, config.task.clicks_only)
    return dataclasses.replace(rows, row_hashes=dataset.trained_rows.row_hashes)
