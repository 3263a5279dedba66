"""Search for the settings that validate best. After an interruption, the same command resumes."""

import argparse

import tfreq
from tfreq import cli


def run_tune_command(arguments: argparse.Namespace) -> None:
    """Runs the hyperparameter search that the parsed flags specify."""
    tfreq.workflows.tune(
        out=cli.get_output_directory(arguments, "tune-"),
        space=dict(arguments.space),
        trials=arguments.trials,
        **cli.get_training_options(arguments),
    )


def create_parser() -> argparse.ArgumentParser:
    """Creates the parser of `python -m tfreq.tune`."""
    parser = cli.create_parser("tfreq.tune", __doc__)
    cli.add_training_options(parser)
    parser.add_argument(
        "--space",
        action="append",
        default=[],
        type=cli.parse_setting_values,
        metavar="'Name.setting = [a, b]'",
        help="a setting to search, and its values (default: those of the model's paper)",
    )
    parser.add_argument(
        "--trials", type=int, default=20, metavar="N", help="the number of trials (default: 20)"
    )
    parser.add_argument(
        "--out", metavar="DIR", help="the directory for the trials (default: runs/tune-<config>)"
    )
    return parser


def main() -> None:
    """Runs the command with the arguments in `sys.argv`."""
    cli.run_command(create_parser(), run_tune_command)


if __name__ == "__main__":
    main()
