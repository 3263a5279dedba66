"""Print a run's test metrics as JSON, on its own log or on a newer one."""

import argparse
import json

from tfreq import cli


def run_evaluate_command(arguments: argparse.Namespace) -> None:
    """Evaluates the trained model of `--run`, and prints its test metrics as JSON."""
    model = cli.load_recommender(arguments)
    (metrics,) = model.evaluate(arguments.data, **cli.get_reading_options(arguments)).to_pylist()
    print(json.dumps(metrics, indent=2))


def create_parser() -> argparse.ArgumentParser:
    """Creates the parser of `python -m tfreq.evaluate`."""
    parser = cli.create_parser("tfreq.evaluate", __doc__)
    cli.add_run_options(parser)
    parser.add_argument("--data", metavar="PATH", help="another log than the run's own")
    cli.add_rerank_options(parser)
    return parser


def main() -> None:
    """Runs the command with the arguments in `sys.argv`."""
    cli.run_command(create_parser(), run_evaluate_command)


if __name__ == "__main__":
    main()
