"""Turn a log of any size into shards, which `train --data DIR` streams."""

import argparse

import tfreq
from tfreq import cli


def run_prepare_command(arguments: argparse.Namespace) -> None:
    """Preprocesses the log `--data` into shards in `--out`, which training can stream."""
    tfreq.workflows.prepare(
        data=arguments.data,
        config=arguments.config,
        out=arguments.out,
        spark=arguments.spark,
        partitions=arguments.partitions,
        init_from=arguments.init_from,
        refit=arguments.refit,
        model=arguments.model,
        **cli.get_target_options(arguments),
    )


def create_parser() -> argparse.ArgumentParser:
    """Creates the parser of `python -m tfreq.prepare`."""
    parser = cli.create_parser("tfreq.prepare", __doc__)
    cli.add_data_options(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the directory to write")
    cli.add_spark_options(parser)
    parser.add_argument(
        "--init-from", metavar="RUN", help="the finished run that training will start from"
    )
    parser.add_argument(
        "--refit",
        action=argparse.BooleanOptionalAction,
        help="whether to prepare the data for a refit too (default: yes)",
    )
    return parser


def main() -> None:
    """Runs the command with the arguments in `sys.argv`."""
    cli.run_command(create_parser(), run_prepare_command)


if __name__ == "__main__":
    main()
