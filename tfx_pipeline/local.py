"""Runs the pipeline on the local machine."""

import dataclasses
import os
from collections.abc import Sequence

import apache_beam as beam
from tfx import v1 as tfx
from tfx.dsl.compiler.compiler import Compiler
from tfx.orchestration.metadata import Metadata

from tfreq.data.readers.loading import compute_source_fingerprint
from tfreq.errors import TfreqError
from tfreq.utils import storage
from tfreq.utils.lock import lock_directory
from tfx_pipeline.model_registry import restore_blessed_record
from tfx_pipeline.pipeline import (
    PipelineOptions,
    add_default_runner,
    create_metadata_config,
    create_pipeline,
)
from tfx_pipeline.summary import print_summary_on_exit

# They depend on files that users edit or delete.
UNCACHED_STEPS = ("CuratedSchema", "Pusher")


def run_locally(options: PipelineOptions) -> None:
    """Runs all steps of the TFX pipeline in this process, and prints a summary of them.

    The pipeline's directory, `options.root`, is locked meanwhile.
    """
    root = _resolve_root(options.root)
    _check_beam_runner(options.beam_options)
    data_fingerprint = compute_source_fingerprint(options.config.source)
    with lock_directory(root, "--root"):
        with Metadata(create_metadata_config(root)) as metadata:
            restore_blessed_record(root, metadata.store)
        pipeline = create_pipeline(dataclasses.replace(options, root=root), data_fingerprint)
        compiled_pipeline = Compiler().compile(pipeline)
        for node in compiled_pipeline.nodes:
            if node.pipeline_node.node_info.id in UNCACHED_STEPS:
                node.pipeline_node.execution_options.caching_options.enable_cache = False
        with print_summary_on_exit(pipeline):
            tfx.orchestration.LocalDagRunner().run_with_ir(compiled_pipeline)


def _resolve_root(root: str) -> str:
    """Returns the pipeline's directory `root` as an absolute path.

    It raises `TfreqError` if the path is in an object store, or has a glob character.
    """
    if not storage.is_local(root):
        raise TfreqError(
            "--root holds an SQLite file, so it must be a local or a shared directory."
        )
    root = os.path.abspath(os.path.expanduser(root))
    if set(root) & set("*?["):
        raise TfreqError(f"TFX reads * ? and [ as patterns, so --root cannot be {root}.")
    return root


def _check_beam_runner(beam_options: Sequence[str]) -> None:
    """Raises `TfreqError` if Beam cannot create the runner that `beam_options` name."""
    try:
        parsed = beam.options.pipeline_options.PipelineOptions(add_default_runner(beam_options))
        beam.runners.create_runner(parsed.get_all_options()["runner"])
    except ValueError as error:
        raise TfreqError(f"--beam: {error}") from None
