"""Compare models or ablations on one log. After an interruption, the same command resumes."""

import argparse

import tfreq
from tfreq import cli


def run_compare_command(arguments: argparse.Namespace) -> None:
    """Trains and compares the models, ablations or setting values that the parsed flags name."""
    tfreq.workflows.compare(
        out=cli.get_output_directory(arguments, "compare-"),
        models=arguments.models,
        ablations=arguments.ablations,
        sweep=dict(arguments.sweep),
        seeds=arguments.seeds,
        **cli.get_training_options(arguments),
    )


def create_parser() -> argparse.ArgumentParser:
    """Creates the parser of `python -m tfreq.compare`."""
    parser = cli.create_parser("tfreq.compare", __doc__)
    cli.add_training_options(parser)
    parser.add_argument(
        "--models", nargs="+", default=[], metavar="NAME", help="the models to compare, or `all`"
    )
    parser.add_argument(
        "--ablations", action="store_true", help="add the first model without each of its parts"
    )
    parser.add_argument(
        "--sweep",
        action="append",
        default=[],
        type=cli.parse_setting_values,
        metavar="'Name.setting = [a, b]'",
        help="add the first model with each of these values",
    )
    parser.add_argument(
        "--seeds",
        type=int,
        default=3,
        metavar="N",
        help="the number of runs of each variant (default: 3)",
    )
    parser.add_argument(
        "--out", metavar="DIR", help="the directory for the runs (default: runs/compare-<config>)"
    )
    return parser


def main() -> None:
    """Runs the command with the arguments in `sys.argv`."""
    cli.run_command(create_parser(), run_compare_command)


if __name__ == "__main__":
    main()
