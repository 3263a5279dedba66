"""Assembles the pipeline: its steps, and the artifacts that flow between them."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import tensorflow_data_validation as tfdv
from tfx import v1 as tfx
from tfx.dsl.components.base.executor_spec import ExecutorClassSpec

import tfreq
from tfreq.config import Config
from tfreq.utils import storage
from tfx_pipeline.baseline_check import BaselineCheck
from tfx_pipeline.data_validation import SCHEMA_FILE, CuratedSchema, StopOnAnomalies
from tfx_pipeline.evaluator import Evaluator
from tfx_pipeline.event_examples import ALL_SPLIT
from tfx_pipeline.example_gen import ExampleGen
from tfx_pipeline.funnel_options import FunnelOptions
from tfx_pipeline.gate import Gate
from tfx_pipeline.held_out_requests import HeldOut
from tfx_pipeline.load_check import LoadCheck
from tfx_pipeline.log_snapshot import StreamingOptions
from tfx_pipeline.model_registry import find_latest_blessed
from tfx_pipeline.pusher import VersionedPushExecutor
from tfx_pipeline.refit import Refit
from tfx_pipeline.trainer import train_candidate

PIPELINE_NAME = "tfreq"
# Beam's default runner downloads a binary, and without an image TFX packs itself for the workers.
IN_PROCESS_BEAM_OPTIONS = (
    "--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner",
    "--sdk_container_image=unused",
)


@dataclasses.dataclass(frozen=True)
class PipelineOptions:
    """The parsed options of the command `tfx_pipeline.run`."""

    config: Config
    gate: Gate
    funnel: FunnelOptions
    root: str
    beam_options: Sequence[str]
    streaming: StreamingOptions | None


def add_default_runner(beam_options: Sequence[str]) -> list[str]:
    """Returns `beam_options`, with the in-process runner unless they name another."""
    if any(option.startswith("--runner") for option in beam_options):
        return list(beam_options)
    return [*IN_PROCESS_BEAM_OPTIONS, *beam_options]


def create_pipeline(options: PipelineOptions, data_fingerprint: str | None) -> tfx.dsl.Pipeline:
    """Creates the TFX pipeline that validates the log, then trains, evaluates and pushes a model.

    Every step runs unconditionally, because Kubeflow fails a step that follows a skipped one.

    Args:
        options: The command's options.
        data_fingerprint: Identifies the input files in TFX's cache key. Pass None for an
            orchestrator that reads them later, such as Kubeflow. It has its own metadata store, and
            caching is then off, because nothing would tell it that the files have changed.
    """
    example_gen = ExampleGen(
        source=json.dumps(dataclasses.asdict(options.config.source)),
        streaming=json.dumps(options.streaming),
        fingerprint=data_fingerprint or "unknown",
    )
    events = example_gen.outputs["examples"]
    validation_steps = _create_validation_steps(events, storage.join(options.root, SCHEMA_FILE))
    trainer = _create_trainer(options, events, data_fingerprint)
    trainer.add_upstream_node(validation_steps[-1])
    release_steps = _create_release_steps(options, events, trainer.outputs["model"])
    metadata_config = create_metadata_config(options.root) if data_fingerprint else None
    return tfx.dsl.Pipeline(
        PIPELINE_NAME,
        storage.join(options.root, "artifacts"),
        metadata_connection_config=metadata_config,
        components=[example_gen, *validation_steps, trainer, *release_steps],
        enable_cache=bool(data_fingerprint),
        beam_pipeline_args=add_default_runner(options.beam_options),
    )


def create_metadata_config(root: str) -> Any:
    """Creates the connection config of the ML Metadata database in `root`."""
    path = storage.join(root, "metadata.sqlite")
    return tfx.orchestration.metadata.sqlite_metadata_connection_config(path)


def _create_validation_steps(events: tfx.dsl.Channel, schema_path: str) -> list[tfx.types.BaseNode]:
    """Creates the steps that check `events` against the schema that is kept at `schema_path`."""
    # Sketches, because exact counts of every id would be the slowest step.
    stats_options = tfdv.StatsOptions(experimental_use_sketch_based_topk_uniques=True)
    statistics_gen = tfx.components.StatisticsGen(events, stats_options=stats_options)
    statistics = statistics_gen.outputs["statistics"]
    schema_gen = tfx.components.SchemaGen(statistics, infer_feature_shape=False)
    curated_schema = CuratedSchema(
        inferred=schema_gen.outputs["schema"], statistics=statistics, schema_path=schema_path
    )
    schema = curated_schema.outputs["schema"]
    validator = tfx.components.ExampleValidator(statistics, schema)
    stop_on_anomalies = StopOnAnomalies(
        anomalies=validator.outputs["anomalies"], schema=schema, schema_path=schema_path
    )
    return [statistics_gen, schema_gen, curated_schema, validator, stop_on_anomalies]


def _create_trainer(
    options: PipelineOptions, events: tfx.dsl.Channel, data_fingerprint: str | None
) -> tfx.types.BaseNode:
    """Creates the TFX Trainer step, which trains and tests a new model on the log `events`.

    With a `data_fingerprint`, its cache key covers the data, the config and the last blessed model.
    """
    config_text = options.config.text
    recipe = None
    blessed_uri = None
    if data_fingerprint:
        streaming = json.dumps(options.streaming)
        recipe_text = f"{tfreq.__version__} {data_fingerprint} {streaming} {config_text}"
        recipe = hashlib.sha256(recipe_text.encode()).hexdigest()
        # The step finds the blessed model itself. Here it only becomes part of the cache's key.
        blessed_uri = find_latest_blessed(options.root, recipe)
    return tfx.components.Trainer(
        examples=events,
        run_fn=f"{train_candidate.__module__}.{train_candidate.__name__}",
        train_args=tfx.proto.TrainArgs(splits=[ALL_SPLIT]),
        eval_args=tfx.proto.EvalArgs(splits=[ALL_SPLIT]),
        custom_config={
            "config": config_text,
            "root": options.root,
            "recipe": recipe,
            "blessed": blessed_uri,
        },
    )


def _create_release_steps(
    options: PipelineOptions, events: tfx.dsl.Channel, candidate: tfx.dsl.Channel
) -> list[tfx.types.BaseNode]:
    """Creates the TFX steps that follow the Trainer, for its model `candidate`.

    They evaluate and bless it, refit it (train it further on the held-out rows), check that its
    export loads, and push it. `events` is ExampleGen's output, which holds the log.
    """
    funnel_options = options.funnel.to_json()
    held_out = HeldOut(events=events, model=candidate)
    requests = held_out.outputs["examples"]
    evaluator = Evaluator(requests, candidate, eval_config=options.gate.build_eval_config())
    baseline_check = BaselineCheck(
        events=events,
        model=candidate,
        evaluated=evaluator.outputs["blessing"],
        root=options.root,
        margin=options.gate.baseline_margin,
        funnel_options=funnel_options,
    )
    blessing = baseline_check.outputs["blessing"]
    refit = Refit(
        events=events,
        candidate=candidate,
        gate=blessing,
        funnel_options=funnel_options,
        root=options.root,
    )
    load_check = LoadCheck(
        model=refit.outputs["model"],
        examples=requests,
        evaluation=evaluator.outputs["evaluation"],
        gate=blessing,
        funnel_options=funnel_options,
    )
    destination = tfx.proto.PushDestination()
    destination.filesystem.base_directory = storage.join(options.root, "serving")
    pusher = tfx.components.Pusher(
        refit.outputs["model"],
        blessing,
        load_check.outputs["blessing"],
        destination,
        custom_executor_spec=ExecutorClassSpec(VersionedPushExecutor),
    )
    return [held_out, evaluator, baseline_check, refit, load_check, pusher]
