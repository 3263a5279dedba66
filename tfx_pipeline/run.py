"""From a raw log to a pushed model, through TFX. Run it again whenever there is new data."""

import argparse
import importlib.util
import logging
import warnings

from tfreq import cli
from tfreq.errors import TfreqError


def run_pipeline(arguments: argparse.Namespace) -> None:
    """Runs the pipeline locally, or compiles it for Kubeflow, as the parsed `arguments` say."""
    if not importlib.util.find_spec("tfx"):
        raise TfreqError(
            "The pipeline needs the tfx extra. In tfreq's checkout, run `make tfx`, and use "
            ".venv-tfx/bin/python. On Python 3.13 with glibc 2.39, pip install '.[tfx]' works too."
        )
    if bool(arguments.compile) != bool(arguments.image):
        raise TfreqError("--compile and --image go together.")
    if arguments.partitions is not None and arguments.partitions < 1:
        raise TfreqError(f"--partitions must be at least 1, not {arguments.partitions}.")
    from tfreq.workflows.options import build_config

    # The data's path is added last, because `build_config` reads it, and --compile must not.
    training_options = cli.get_training_options(arguments)
    data_path = training_options.pop("data")
    config = build_config(None, **training_options)
    config = config.override_settings({"Source.path": data_path} if data_path else {})
    if not config.run.export:
        raise TfreqError(
            "The pipeline validates and pushes a SavedModel, so Run.export must be True."
        )
    if not arguments.verbose:
        logging.disable(logging.ERROR)
        warnings.simplefilter("ignore")
    from tfx_pipeline import kubeflow, local
    from tfx_pipeline.funnel_options import FunnelOptions
    from tfx_pipeline.gate import Gate
    from tfx_pipeline.log_snapshot import StreamingOptions
    from tfx_pipeline.pipeline import PipelineOptions

    gate = Gate.create(
        config.task,
        dict(arguments.floor),
        arguments.max_drop,
        arguments.baseline_margin,
        by_value=bool(config.source.value),
    )
    funnel = FunnelOptions()
    if ranker_options := cli.load_rerank_options(arguments):
        funnel = FunnelOptions.create(
            config.task, arguments.rerank, arguments.rerank_model, **ranker_options
        )
    streaming = StreamingOptions(arguments.spark, arguments.partitions)
    options = PipelineOptions(
        config=config,
        gate=gate,
        funnel=funnel,
        root=arguments.root,
        beam_options=arguments.beam,
        streaming=streaming if arguments.stream or any(streaming) else None,
    )
    if arguments.compile:
        kubeflow.write_spec(
            options, arguments.compile, arguments.image, arguments.cpus, arguments.memory
        )
    else:
        local.run_locally(options)


def create_parser() -> argparse.ArgumentParser:
    """Creates the parser of the command's options."""
    parser = cli.create_parser("tfx_pipeline.run", __doc__)
    cli.add_training_options(parser)
    add = parser.add_argument
    add("--root", required=True, metavar="DIR", help="holds the artifacts and the pushed models")
    add(
        "--floor",
        action="append",
        default=[],
        type=_parse_floor,
        metavar="METRIC=VALUE",
        help="the minimum AUC or GAUC, or HR@10 or NDCG@10, that is pushed",
    )
    add("--max-drop", type=float, metavar="FRACTION", help="allowed loss against the blessed model")
    add(
        "--baseline-margin",
        type=float,
        default=0.0,
        metavar="FRACTION",
        help="allowed loss against the best counting baseline (default: 0)",
    )
    cli.add_rerank_options(parser)
    add("--stream", action="store_true", help="train from shards; the next two options imply it")
    cli.add_spark_options(parser)
    add("--beam", action="append", default=[], metavar="OPTION", help="as --beam=--runner=NAME")
    add("--compile", metavar="FILE", help="write a Kubeflow or Vertex pipeline, and run nothing")
    add("--image", help="for --compile: an image that has tfreq with its tfx and gcs extras")
    add("--cpus", type=int, default=4, metavar="N", help="for --compile: of a step (default: 4)")
    add(
        "--memory",
        type=float,
        default=16.0,
        metavar="GB",
        help="for --compile: of a step (default: 16)",
    )
    add("--verbose", action="store_true", help="show the messages of TFX and Beam")
    return parser


def _parse_floor(text: str) -> tuple[str, float]:
    """Parses a value of `--floor`, such as `AUC=0.7`, into the metric's name and its minimum."""
    name, _, value = text.partition("=")
    try:
        return name.strip().upper(), float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"write it as AUC=0.7, not {text!r}") from None


if __name__ == "__main__":
    cli.run_command(create_parser(), run_pipeline)
