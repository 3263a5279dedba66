"""Analyse the spectra and the robustness of runs, or how a sweep's score depends on settings."""

import argparse

import tfreq
from tfreq import cli


def run_analyse_command(arguments: argparse.Namespace) -> None:
    """Writes an HTML analysis of trained runs or of a sweep, as the parsed flags specify."""
    tfreq.workflows.analyse(
        arguments.run or (),
        arguments.out,
        sweep=arguments.sweep,
        data=arguments.data,
        models=arguments.model,
    )


def create_parser() -> argparse.ArgumentParser:
    """Creates the parser of `python -m tfreq.analyse`."""
    parser = cli.create_parser("tfreq.analyse", __doc__)
    input_group = parser.add_mutually_exclusive_group(required=True)
    input_group.add_argument(
        "--run", nargs="+", action="extend", metavar="DIR", help="finished runs"
    )
    input_group.add_argument(
        "--sweep", metavar="DIR", help="the --out of tfreq.compare or tfreq.tune"
    )
    parser.add_argument("--data", metavar="PATH", help="a newer log (default: the run's own)")
    parser.add_argument(
        "--model",
        action="append",
        default=[],
        metavar="NAME",
        help="a run's model, if it is not part of tfreq",
    )
    parser.add_argument("--out", default="analysis.html", metavar="FILE", help="the page to write")
    return parser


def main() -> None:
    """Runs the command with the arguments in `sys.argv`."""
    cli.run_command(create_parser(), run_analyse_command)


if __name__ == "__main__":
    main()
