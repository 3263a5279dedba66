"""Stores benchmark results, with the method of each, as JSON files in `benchmarks/results`.

A file has `methods` and `rows`. A row has a `case` that identifies it, its `values`, and the index
of its `method`. `benchmarks.tables` generates the tables of the docs from these files.
"""

import argparse
import dataclasses
import importlib.metadata
import json
import os
import platform
import shlex
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

RESULTS_DIRECTORY = Path(__file__).with_name("results")
RECORDED_PACKAGES = ("tensorflow", "keras", "jax", "onnxruntime", "lightgbm", "tfx")


@dataclasses.dataclass(frozen=True)
class Method:
    """How rows were measured. A fact that is unknown, or that does not apply, is None.

    Attributes:
        command: The command line. Reference data, such as published scores, has none.
        hardware: The machine, as a phrase that can follow "on".
        software: The libraries and their versions.
        commit: The commit of tfreq.
        note: Any other condition that a reader of the rows must know, in whole sentences.
    """

    command: str | None = None
    hardware: str | None = None
    software: str | None = None
    commit: str | None = None
    note: str | None = None


@dataclasses.dataclass(frozen=True)
class ResultRow:
    """The `values` that a `method` measured for one `case`, such as `{"log": "grocery"}`."""

    case: dict[str, Any]
    values: dict[str, Any]
    method: Method


def read_rows(path: Path) -> list[ResultRow]:
    """Reads the rows of a results file."""
    content = json.loads(path.read_text(encoding="utf-8"))
    methods = [Method(**method) for method in content["methods"]]
    return [
        ResultRow(row["case"], row["values"], methods[row["method"]]) for row in content["rows"]
    ]


def write_rows(path: Path, rows: list[ResultRow]) -> None:
    """Writes a results file, in which each distinct method occurs once."""
    methods = list(dict.fromkeys(row.method for row in rows))
    content = {
        "methods": [dataclasses.asdict(method) for method in methods],
        "rows": [
            {"case": row.case, "method": methods.index(row.method), "values": row.values}
            for row in rows
        ],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def upsert_row(path: Path, new_row: ResultRow) -> None:
    """Replaces the row of a results file that has the case of `new_row`, or appends `new_row`."""
    rows = read_rows(path) if path.exists() else []
    cases = [row.case for row in rows]
    if new_row.case in cases:
        rows[cases.index(new_row.case)] = new_row
    else:
        rows.append(new_row)
    write_rows(path, rows)


def average_values(seed_values: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Returns the mean of each value over the runs of several seeds."""
    return {
        name: statistics.fmean(values[name] for values in seed_values) for name in seed_values[0]
    }


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Creates a benchmark's argument parser, with the `--save` option that `Recorder` takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--save",
        nargs="?",
        type=Path,
        const=RESULTS_DIRECTORY,
        metavar="DIRECTORY",
        help="write the results as JSON, by default into benchmarks/results",
    )
    return parser


class Recorder:
    """Prints a benchmark's rows, and saves each as soon as it is measured.

    Args:
        output_directory: The directory of the results files, or None to only print.
        hardware: The device that is measured, if it is not this machine's CPU.
    """

    def __init__(self, output_directory: Path | None, hardware: str | None = None) -> None:
        self._output_directory = output_directory
        self._printed_columns: list[str] = []
        self._method = describe_method(hardware) if output_directory else Method()

    def record(self, name: str, case: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        """Prints the `values` of one `case`, and saves them in the results file `name`."""
        self._print_row({**case, **values})
        if self._output_directory:
            row = ResultRow(dict(case), dict(values), self._method)
            upsert_row(self._output_directory / f"{name}.json", row)

    def _print_row(self, fields: Mapping[str, Any]) -> None:
        """Prints a Markdown row, under a new header if its columns differ from the last row's."""
        if list(fields) != self._printed_columns:
            self._printed_columns = list(fields)
            print("\n" + format_markdown_header(self._printed_columns))
        texts = [
            str(round(value, 4) if isinstance(value, float) else value) for value in fields.values()
        ]
        print(format_markdown_row(texts), flush=True)


def describe_method(hardware: str | None) -> Method:
    """Returns the command, machine, library versions and commit of the running benchmark."""
    command = shlex.join(["python", *sys.orig_argv[1:]])
    versions = [
        f"{distribution.name} {distribution.version}"
        for package in RECORDED_PACKAGES
        for distribution in importlib.metadata.distributions(name=package)
    ]
    git_describe = subprocess.run(
        ["git", "describe", "--always", "--dirty"],
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        check=False,
    )
    return Method(
        command=command,
        hardware=hardware or f"{os.process_cpu_count()} {platform.machine()} cores",
        software=", ".join(versions),
        commit=git_describe.stdout.strip() or None,
    )


def format_markdown_row(texts: list[str]) -> str:
    """Formats one row of a Markdown table."""
    return f"| {' | '.join(texts)} |"


def format_markdown_header(column_names: list[str]) -> str:
    """Formats the two header lines of a Markdown table."""
    return format_markdown_row(column_names) + "\n" + "|---" * len(column_names) + "|"
