"""The flags and the error handling that the commands share.

This module imports nothing slow, so that `--help` responds immediately.
"""

import argparse
import ast
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tfreq
from tfreq.errors import TfreqError
from tfreq.utils.public_api import disable_flag_translation
from tfreq.utils.runtime import import_tensorflow_for_command


def create_parser(module_name: str, description: str | None) -> argparse.ArgumentParser:
    """Creates the parser of the command `python -m <module_name>`, without flags."""
    return argparse.ArgumentParser(f"python -m {module_name}", description=description)


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    """Adds the flags `--column` (column roles), `--where` (row filter) and `--set` (settings)."""
    parser.add_argument(
        "--column",
        action="append",
        default=[],
        type=_parse_column_role,
        metavar="ROLE=NAME",
        help="which column is the user, item, time, label, weight, order or history; "
        "ROLE= says that there is none",
    )
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="CONDITION",
        help="keep only the rows that meet it, as in \"quantity > 0 and country = 'DE'\"",
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="'Name.setting = value'",
        help="change a setting of the config",
    )


def add_data_options(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that select a config, a log and what to predict from it to `parser`.

    They are `--config`, `--data`, `--model`, `--target`, `--value`, `--horizon`, `--column`,
    `--where` and `--set`.
    """
    parser.add_argument(
        "--config", required=True, help="a gin file, or the name of a shipped one, such as click"
    )
    parser.add_argument(
        "--data", metavar="PATH", help="the log: a file, a directory, a glob or tfds:NAME"
    )
    parser.add_argument(
        "--model", metavar="NAME", help="another model, such as sasrec or my_package.MyModel"
    )
    parser.add_argument(
        "--target",
        action="append",
        default=[],
        metavar="CONDITION",
        help="predict only the rows that meet it, as in \"event = 'purchase'\"; all stay history",
    )
    parser.add_argument(
        "--value", metavar="COLUMN", help="rank by the expected value of this column, such as price"
    )
    parser.add_argument(
        "--horizon",
        metavar="DURATION",
        help="predict the targets within this time after a request, such as 7d",
    )
    add_reading_options(parser)


def add_training_options(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of a command that trains a model to `parser`.

    They are `--epochs`, `--seed` and those of `add_data_options`.
    """
    add_data_options(parser)
    parser.add_argument("--epochs", type=int, metavar="N", help="the maximum number of epochs")
    parser.add_argument("--seed", type=int, metavar="N", help="the seed of all random numbers")


def add_spark_options(parser: argparse.ArgumentParser) -> None:
    """Adds the flags for running on a Spark cluster to `parser`.

    They are `--spark` (the master URL) and `--partitions` (the number of partitions that the log is
    divided into, by user).
    """
    parser.add_argument(
        "--spark", metavar="MASTER_URL", help="run on this Spark cluster instead of locally"
    )
    parser.add_argument(
        "--partitions",
        type=int,
        metavar="N",
        help="the number of partitions of users (default: one per two million rows)",
    )


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of a command that loads a trained model from a run directory.

    They are `--run`, `--model`, `--column`, `--where` and `--set`.
    """
    parser.add_argument(
        "--run", required=True, metavar="DIR", help="the directory of a finished run"
    )
    parser.add_argument(
        "--model", metavar="NAME", help="the run's model, if it is not part of tfreq"
    )
    add_reading_options(parser)


def add_rerank_options(parser: argparse.ArgumentParser) -> None:
    """Adds the flags for a click model that reranks the retrieved items.

    They are `--rerank`, `--rerank-model`, `--num-candidates` and `--rerank-order`.
    """
    parser.add_argument(
        "--rerank", metavar="DIR", help="a click run that ranks what the next-item model retrieves"
    )
    parser.add_argument(
        "--rerank-model", metavar="NAME", help="that run's model, if it is not part of tfreq"
    )
    parser.add_argument(
        "--num-candidates",
        type=int,
        metavar="N",
        help="the number of items to rerank (default: 200)",
    )
    parser.add_argument(
        "--rerank-order",
        choices=["fitted", "click"],
        help="sort by a ranker that is fitted on both models, or by the click model alone "
        "(default: fitted, unless earlier releases trained both runs)",
    )


def load_rerank_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Loads the click model of `--rerank`, and returns keyword arguments for `Model.reranked_by`.

    They are `ranker` and, if their flags are set, `num_candidates` and `order`. Without `--rerank`
    the result is empty, and any other reranking flag raises `TfreqError`.
    """
    if not arguments.rerank:
        for name in ("rerank_model", "rerank_data", "rerank_order", "num_candidates"):
            if getattr(arguments, name, None) is not None:
                raise TfreqError(f"--{name.replace('_', '-')} needs --rerank.")
        return {}
    options: dict[str, Any] = {"ranker": tfreq.load(arguments.rerank, arguments.rerank_model)}
    if arguments.num_candidates is not None:
        options["num_candidates"] = arguments.num_candidates
    if arguments.rerank_order:
        options["order"] = arguments.rerank_order
    return options


def load_recommender(arguments: argparse.Namespace) -> "tfreq.Model | tfreq.Funnel":
    """Loads the trained model of `--run`.

    With `--rerank`, it returns a two-stage recommender, in which that click model reranks the items
    that the model of `--run` retrieves.
    """
    model = tfreq.load(arguments.run, arguments.model)
    if rerank_options := load_rerank_options(arguments):
        return model.reranked_by(**rerank_options)
    return model


def get_reading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Converts the flags `--column`, `--where` and `--set` to Python API keyword arguments.

    The keys are `columns` (a map of role, such as "user", to column name), `where` (all row filters
    joined with "and") and `bindings` (the config overrides of `--set`).
    """
    return {
        "columns": dict(arguments.column),
        "where": _join_conditions(arguments.where),
        "bindings": arguments.set,
    }


def get_target_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Converts the flags that say what is read and predicted to Python API keyword arguments.

    The keys are `target`, `value`, `horizon` and those of `get_reading_options`.
    """
    return {
        "target": _join_conditions(arguments.target),
        "value": arguments.value,
        "horizon": arguments.horizon,
        **get_reading_options(arguments),
    }


def get_training_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Converts the parsed training flags to keyword arguments of the Python API.

    The keys are `data`, `config`, `model`, `epochs`, `seed` and those of `get_target_options`.
    """
    return {
        "data": arguments.data,
        "config": arguments.config,
        "model": arguments.model,
        "epochs": arguments.epochs,
        "seed": arguments.seed,
        **get_target_options(arguments),
    }


def get_output_directory(arguments: argparse.Namespace, prefix: str = "") -> str:
    """Returns `--out`, or by default `runs/<prefix><name of the config>`."""
    return arguments.out or str(Path("runs", prefix + Path(arguments.config).stem))


def parse_setting_values(text: str) -> tuple[str, list[Any]]:
    """Parses `Name.setting = [a, b]` into the name of the setting and its list of values."""
    name, _, literal = text.partition("=")
    try:
        values = ast.literal_eval(literal.strip())
    except (ValueError, SyntaxError):
        values = None
    if not isinstance(values, list):
        raise argparse.ArgumentTypeError(f"write it as 'Name.setting = [a, b]', not {text!r}")
    return name.strip(), values


def run_command(
    parser: argparse.ArgumentParser, command: Callable[[argparse.Namespace], None]
) -> None:
    """Parses the command line, imports TensorFlow, and calls `command` with the parsed flags.

    A `TfreqError` or an interrupt exits with a message and a nonzero status, without a traceback.
    """
    arguments = parser.parse_args()
    try:
        import_tensorflow_for_command()
        with disable_flag_translation():
            command(arguments)
    except TfreqError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Stopped.", file=sys.stderr)
        sys.exit(128 + getattr(interrupt, "signal_number", signal.SIGINT))


def _join_conditions(conditions: list[str]) -> str | None:
    """Joins the `conditions` of a repeated flag with "and", or returns None if there are none."""
    if len(conditions) > 1:
        conditions = [f"({condition})" for condition in conditions]
    return " and ".join(conditions) or None


def _parse_column_role(text: str) -> tuple[str, str | None]:
    """Parses `ROLE=NAME` into the role and the column name, which is None if it is empty."""
    role, separator, column_name = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"write it as user=CustomerID, not {text!r}")
    return role.strip(), column_name.strip() or None
