"""Export a run, or two as a funnel, for TF Serving or for ONNX."""

import argparse

from tfreq import cli


def run_export_command(arguments: argparse.Namespace) -> None:
    """Exports the trained model of `--run` as a SavedModel or ONNX file, and prints the path."""
    options = {
        "format": arguments.format,
        "k": arguments.k,
        "items": arguments.items,
        "withdraw_unlisted": arguments.withdraw_unlisted,
        "data": arguments.data,
        "rerank_data": arguments.rerank_data,
        "recall": arguments.recall,
        "signature": arguments.signature,
    }
    options = {name: value for name, value in options.items() if value is not None}
    model = cli.load_recommender(arguments)
    export_path = model.export(arguments.out, **options, **cli.get_reading_options(arguments))
    print("Exported to", export_path)


def create_parser() -> argparse.ArgumentParser:
    """Creates the parser of `python -m tfreq.export`."""
    parser = cli.create_parser("tfreq.export", __doc__)
    cli.add_run_options(parser)
    parser.add_argument(
        "--format", choices=["saved_model", "onnx"], help="default: by the suffix of --out"
    )
    parser.add_argument(
        "--out",
        required=True,
        metavar="PATH",
        help="the directory that gets the next version of a SavedModel, or the ONNX file",
    )
    parser.add_argument(
        "--k",
        type=int,
        default=10,
        help="the number of items that serving_default returns (default: 10)",
    )
    parser.add_argument(
        "--items", metavar="FILE", help="an item table with newer attributes or new items"
    )
    parser.add_argument(
        "--withdraw-unlisted", action="store_true", help="recommend only the items of --items"
    )
    parser.add_argument(
        "--data", metavar="PATH", help="a newer log, for fresh popularity and count features"
    )
    parser.add_argument(
        "--recall",
        type=float,
        metavar="FRACTION",
        help="the fraction of the top 100 items that the search must find; 1 is exact "
        "(default: 0.96)",
    )
    parser.add_argument(
        "--signature", default="serving_default", help="the signature that an ONNX file holds"
    )
    cli.add_rerank_options(parser)
    parser.add_argument(
        "--rerank-data", metavar="PATH", help="a newer log for the click run, in place of --data"
    )
    return parser


def main() -> None:
    """Runs the command with the arguments in `sys.argv`."""
    cli.run_command(create_parser(), run_export_command)


if __name__ == "__main__":
    main()
