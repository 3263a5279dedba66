"""The workflow that turns a log of any size into prepared data."""

import os
import time
from typing import Unpack

from tfreq.config import Config
from tfreq.data.preprocessing.directories import PreparedDirectory
from tfreq.data.preprocessing.job import get_split_start
from tfreq.data.preprocessing.manifest import STORED_SPLITS, TESTED, Manifest, RefitRows
from tfreq.data.preprocessing.preparation import ParentVocabulary, write_stages
from tfreq.data.preprocessing.spark import open_executor
from tfreq.data.preprocessing.stored_partitions import StoredPartitions
from tfreq.data.readers.loading import materialize_source
from tfreq.data.readers.source import Source
from tfreq.models.registry import ModelReference
from tfreq.utils import storage
from tfreq.utils.console import Console
from tfreq.utils.lock import lock_directory
from tfreq.workflows.data_source import should_refit_on_all_rows
from tfreq.workflows.options import Path, Table, TargetOptions, build_config, get_frame, get_path
from tfreq.workflows.parent_run import apply_detected_settings, get_inherited_settings, load_parent
from tfreq.workflows.prepared_settings import format_fixed_settings


def prepare(
    data: Table,
    config: Path,
    out: Path,
    *,
    spark: str | None = None,
    partitions: int | None = None,
    init_from: Path | None = None,
    refit: bool | None = None,
    model: ModelReference | None = None,
    quiet: bool = False,
    **options: Unpack[TargetOptions],
) -> None:
    """Turns a log of any size into shards, as `python -m tfreq.prepare` does.

    `tfreq.fit` takes the directory as its `data`, and streams the shards.

    Args:
        data, config: As for `tfreq.fit`.
        out: The directory to write.
        spark: The URL of a Spark master. By default, this machine does the work with DuckDB.
        partitions: How many groups the users are divided into. By default, each has about two
            million rows. Memory grows with the size of a partition.
        init_from: The finished run that training on this data will start from.
        refit: Whether the data for a refit is prepared too. By default, the config decides.
        model: Another model than the config's.
        quiet: Whether to print nothing.
        options: `columns`, `where`, `target`, `value`, `horizon` and `bindings`, as for
            `tfreq.fit`. The horizon is only a default, which a run on the shards may replace.
    """
    values = {"Run.init_from": get_path(init_from), "Run.refit": refit}
    settings = build_config(data, config, values, model=model, **options)
    write_prepared(settings, get_frame(data), os.fspath(out), spark, partitions, Console(quiet))


def write_prepared(
    config: Config,
    frame: Table,
    out: str,
    spark: str | None,
    partitions: int | None,
    console: Console,
    split_after: float | None = None,
) -> None:
    """Splits the log of `config`, and writes it to the directory `out` as training shards.

    `spark` is the URL of a Spark master, or None for this machine. `partitions` is the number of
    groups that the users are divided into, or None to derive it from the size of the log.

    Args:
        frame: A table that replaces the config's source, or None.
        split_after: Unless it is a warm start, all log rows up to this time are training rows, and
            only the later ones are split.
    """
    start_time = time.perf_counter()
    directory = PreparedDirectory(storage.make_absolute(out))
    config, source, parent = _apply_parent(config)
    parent_rows = parent.trained_rows.get_learned_rows() if parent else None
    with lock_directory(directory.path):
        directory.initialize()
        with (
            materialize_source(source, frame, directory.get_path("log.parquet")) as file_source,
            open_executor(spark) as executor,
        ):
            stored_partitions = StoredPartitions.write(
                file_source,
                directory,
                executor,
                partition_count=partitions,
                requirements=config.task.get_preprocessing_requirements(config.task_settings),
                split_after=get_split_start(split_after, parent_rows),
                max_eval_samples=config.data.max_eval_samples,
                log_info=console.log_info,
            )
            manifest = write_stages(
                stored_partitions,
                config.data,
                settings=format_fixed_settings(config),
                parent=parent,
                split_after=split_after,
                refit_rows=_choose_refit_rows(config),
            )
        directory.write_manifest(manifest)
    console.log_info(*_describe_prepared_data(manifest))
    console.log_info(f"Saved in {directory.path}, after {time.perf_counter() - start_time:.0f} s")


def _apply_parent(config: Config) -> tuple[Config, Source, ParentVocabulary | None]:
    """Loads the parent of a warm start, if `config` has one, and applies its settings.

    Returns:
        The config to store, the source to read, and the parent without its weights. Only the
        source has the settings that were detected from the parent's log.
    """
    if not config.run.init_from:
        return config, config.source, None
    parent = load_parent(config)
    config = config.override_settings(get_inherited_settings(config, parent))
    source = apply_detected_settings(config, parent).source
    return config, source, ParentVocabulary(parent.schema, parent.rows)


def _choose_refit_rows(config: Config) -> RefitRows | None:
    """Returns which log rows the refit (further training after the test) of `config` uses.

    It is `all`, `new` for the held-out rows only, or None if `config` has no refit.
    """
    if not config.run.refit:
        return None
    return "all" if should_refit_on_all_rows(config) else "new"


def _describe_prepared_data(manifest: Manifest) -> list[str]:
    """Returns console lines that summarize the shards of `manifest`, with samples per split.

    If a warm start has too few new rows to be split, the lines say that instead.
    """
    if manifest.too_few_rows_message:
        consequence = "A run on this data only refreshes its parent's counts"
        return [manifest.too_few_rows_message, consequence]
    stage = manifest.stages[TESTED]
    train, validation, test = (stage.sample_counts[split] for split in STORED_SPLITS)
    return [*stage.summary, f"Samples: {train:,} train, {validation:,} validation, {test:,} test"]
