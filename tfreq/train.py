"""Train a model, test it, and export it. After an interruption, the same command resumes."""

import argparse

import tfreq
from tfreq import cli


def run_train_command(arguments: argparse.Namespace) -> None:
    """Trains, tests and exports a model with `tfreq.fit`, as the parsed flags specify."""
    tfreq.fit(
        out=cli.get_output_directory(arguments),
        init_from=arguments.init_from,
        negatives_from=arguments.negatives_from,
        refit=arguments.refit,
        export=arguments.export,
        **cli.get_training_options(arguments),
    )


def create_parser() -> argparse.ArgumentParser:
    """Creates the parser of `python -m tfreq.train`."""
    parser = cli.create_parser("tfreq.train", __doc__)
    cli.add_training_options(parser)
    parser.add_argument("--out", metavar="DIR", help="the run directory (default: runs/<config>)")
    parser.add_argument(
        "--init-from", metavar="RUN", help="start from a finished run, and train on newer data"
    )
    parser.add_argument(
        "--negatives-from", metavar="RUN", help="learn to rank what a next-item run retrieves"
    )
    parser.add_argument(
        "--refit",
        action=argparse.BooleanOptionalAction,
        help="whether to train on the held-out rows too, before the export (default: yes)",
    )
    parser.add_argument(
        "--export",
        action=argparse.BooleanOptionalAction,
        help="whether to write a SavedModel (default: yes)",
    )
    return parser


def main() -> None:
    """Runs the command with the arguments in `sys.argv`."""
    cli.run_command(create_parser(), run_train_command)


if __name__ == "__main__":
    main()
