"""Write each user's next items, or each row's click probability, to a CSV or Parquet file."""

import argparse

import tfreq
from tfreq import cli


def run_predict_command(arguments: argparse.Namespace) -> None:
    """Loads the model of `--run`, and writes its predictions for the log `--data` to `--out`."""
    model = tfreq.load(arguments.run, arguments.model)
    model.predict(
        arguments.data,
        k=arguments.k,
        candidates=arguments.candidates,
        now=arguments.now,
        out=arguments.out,
        spark=arguments.spark,
        partitions=arguments.partitions,
        **cli.get_reading_options(arguments),
    )


def create_parser() -> argparse.ArgumentParser:
    """Creates the parser of `python -m tfreq.predict`."""
    parser = cli.create_parser("tfreq.predict", __doc__)
    cli.add_run_options(parser)
    parser.add_argument("--data", required=True, metavar="PATH", help="the log")
    parser.add_argument(
        "--out",
        required=True,
        metavar="PATH",
        help="the .csv or .parquet file to write; with --spark or --partitions, a directory",
    )
    parser.add_argument(
        "--k", type=int, default=10, help="the number of items per user (default: 10)"
    )
    parser.add_argument(
        "--candidates",
        metavar="PATH",
        help="for a click model, the pairs of user and item to score after the whole log",
    )
    parser.add_argument(
        "--now", metavar="TIME", help="when the items are recommended (default: the log's end)"
    )
    cli.add_spark_options(parser)
    return parser


def main() -> None:
    """Runs the command with the arguments in `sys.argv`."""
    cli.run_command(create_parser(), run_predict_command)


if __name__ == "__main__":
    main()
