"""Writes Arrow tables through Beam as the splits of an Examples artifact."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
from tfx.types import artifact_utils
from tfx.types.standard_artifacts import Examples
from tfx_bsl.coders.example_coder import RecordBatchToExamples

from tfreq.utils import storage


def write_splits(
    pipeline: beam.Pipeline, artifact: Examples, splits: Mapping[str, Iterable[pa.Table]]
) -> None:
    """Writes the tables of each of `splits` to `artifact`, as compressed `tf.Example` records.

    The tables go through Parquet files, which any Beam runner can distribute over its workers.
    """
    artifact.split_names = artifact_utils.encode_split_names(list(splits))
    with _create_temporary_directory(artifact) as directory, pipeline:
        for name, tables in splits.items():
            for index, table in enumerate(tables):
                with storage.stage_file(storage.join(directory, f"{name}-{index}")) as local_path:
                    pq.write_table(table, local_path)
            prefix = storage.join(artifact_utils.get_split_uri([artifact], name), "examples")
            _ = (
                pipeline
                | f"Read {name}" >> beam.io.ReadFromParquetBatched(f"{directory}/{name}-*")
                | f"Encode {name}" >> beam.FlatMap(_encode_examples)
                | f"Write {name}" >> beam.io.WriteToTFRecord(prefix, file_name_suffix=".gz")
            )


def _encode_examples(table: pa.Table) -> Iterator[bytes]:
    """Yields each row of `table` as a serialized `tf.Example`."""
    for batch in table.to_batches():
        yield from RecordBatchToExamples(batch)


@contextlib.contextmanager
def _create_temporary_directory(artifact: Examples) -> Iterator[str]:
    """Context manager that yields a directory path inside `artifact`, and removes it on exit."""
    directory = storage.join(artifact.uri, "tables")
    try:
        yield directory
    finally:
        if storage.exists(directory):
            storage.remove(directory)
