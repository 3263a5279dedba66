"""The step ExampleGen: converts any log that `tfreq.train` reads to one example for each user."""

import json

import apache_beam as beam
import numpy as np
from tfx.dsl.component.experimental.annotations import (
    BeamComponentParameter,
    OutputArtifact,
    Parameter,
)
from tfx.dsl.component.experimental.decorators import component
from tfx.types.standard_artifacts import Examples

from tfreq.data.readers.source import Source
from tfx_pipeline.event_examples import ALL_SPLIT, NEWEST_SPLIT, group_rows_by_user
from tfx_pipeline.example_writer import write_splits
from tfx_pipeline.log_snapshot import LogSnapshot, StreamingOptions


def count_newest_rows(row_count: int) -> int:
    """Returns how many of a log's newest rows data validation checks as a separate split.

    It is the largest of 1% of `row_count`, 10% of it capped at 2,000, and 200, but at most
    `row_count`. A small log gets a larger fraction, because few rows would raise false alarms.
    """
    return min(max(row_count // 100, min(row_count // 10, 2000), 200), row_count)


@component(use_beam=True)
def ExampleGen(
    source: Parameter[str],
    streaming: Parameter[str],
    fingerprint: Parameter[str],
    examples: OutputArtifact[Examples],
    pipeline: BeamComponentParameter[beam.Pipeline] = None,
) -> None:
    """TFX step that reads the log, and writes one `tf.Example` for each user for data validation.

    The split `all` has all events and, if the log has timestamps, `newest` has the latest ones.
    With `streaming` options, for a log that is read by partition, both have a sample of the users.
    A copy of the log is stored for the later steps. `source` and `streaming` are JSON.
    `fingerprint` is not read: it only changes TFX's cache key when the input files change.
    """
    streaming_values = json.loads(streaming)
    streaming_options = StreamingOptions(*streaming_values) if streaming_values else None
    log = LogSnapshot(examples.uri).capture(Source(**json.loads(source)), streaming_options)
    rows = np.arange(len(log))
    split_rows = {ALL_SPLIT: rows}
    if (times := log.rows.get("time")) is not None:
        cutoff_index = len(log) - count_newest_rows(len(log))
        split_rows[NEWEST_SPLIT] = rows[times >= np.partition(times, cutoff_index)[cutoff_index]]
    tables = {name: group_rows_by_user(log, indices) for name, indices in split_rows.items()}
    write_splits(pipeline, examples, tables)
