"""The Python API rejects unknown keywords, and its messages name arguments instead of flags."""

import importlib
import inspect
from pathlib import Path

import pandas as pd
import pytest

import tfreq
from tfreq import TfreqError, train
from tfreq.utils.console import Console
from tfreq.utils.flag_names import ARGUMENT_BY_FLAG, translate_flags
from tfreq.utils.public_api import wrap_api_function

STORED_RUNS = Path(__file__).parents[1] / "runs/stored"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Choose another --out.", "Choose another `out`."),
        ("The run's log isn't --data, it's older.", "The run's log isn't `data`, it's older."),
        ("--withdraw-unlisted needs --items.", "`withdraw_unlisted` needs `items`."),
        ("Pass `--no-refit` too.", "Pass `refit=False` too."),
        ("Name it with --column time=NAME.", 'Name it with columns={"time": "NAME"}.'),
        ("Pass --column label= to ignore it.", 'Pass columns={"label": None} to ignore it.'),
        ("Pass --column 'item=Added to cart'.", 'Pass columns={"item": "Added to cart"}.'),
        ("Pass --column item='a, b' here.", 'Pass columns={"item": "a, b"} here.'),
        (
            "Pass --column time=Order Date --column order=at.hour. Retry.",
            'Pass columns={"time": "Order Date", "order": "at.hour"}. Retry.',
        ),
        ("""As in --set 'A.b = "--out"'.""", """As in bindings=['A.b = "--out"']."""),
        ("--where 'x > --data' is incomplete.", "where='x > --data' is incomplete."),
        ("If so, pass --model mine.Recent.", 'If so, pass model="mine.Recent".'),
    ],
)
def test_flags_become_arguments(message, expected):
    assert translate_flags(message) == expected


@pytest.mark.parametrize(
    "message",
    [
        "'use --out here' is not a number.",
        """"it's --data too" is not a number.""",
        "runs/--out/a--data and --output.csv and --data.csv are missing.",
        "Its columns are: --data, user, --out.",
        "To train it: python -m tfreq.train --config best.gin",
        "my --out copy/log.csv is empty.",
    ],
)
def test_user_text_is_not_translated(message):
    assert translate_flags(message, ["my --out copy"]) == message


@pytest.mark.parametrize(
    "name", ["train", "evaluate", "predict", "export", "prepare", "compare", "tune", "analyse"]
)
def test_every_flag_has_an_argument(name):
    parser = importlib.import_module(f"tfreq.{name}").create_parser()
    flags = {flag.removeprefix("--") for flag in parser._option_string_actions}
    assert flags - ARGUMENT_BY_FLAG.keys() == {"-h", "help"}


def test_python_names_the_argument_and_the_command_names_the_flag(command, tmp_path):
    log_path = tmp_path / "log.csv"
    pd.DataFrame({"who": ["a"], "item": ["b"]}).to_csv(log_path, index=False)
    with pytest.raises(TfreqError, match=r'columns=\{"user": "NAME"\}'):
        tfreq.fit(log_path, "next_item", tmp_path / "run", quiet=True)
    with pytest.raises(SystemExit, match="--column user=NAME"):
        command(train, "--config", "next_item", "--data", log_path, "--out", tmp_path / "run")


def test_printed_lines_name_arguments(capsys):
    def print_note():
        """Prints a line that mentions a flag."""
        Console().log_info("3 that do not meet --where")

    wrap_api_function(print_note)()
    print_note()
    expected = ["3 that do not meet `where`", "3 that do not meet --where"]
    assert capsys.readouterr().out.splitlines() == expected


def test_every_public_function_rejects_an_unknown_keyword():
    model = tfreq.load(STORED_RUNS / "v5-next_item")
    funnel = model.reranked_by(STORED_RUNS / "v5-click")
    functions = [
        getattr(tfreq.workflows, name) for name in tfreq.workflows.__all__ if name.islower()
    ]
    functions += [model.evaluate, model.predict, model.export, model.reranked_by]
    functions += [model.item_vectors, model.similar_items, funnel.evaluate, funnel.export]
    for function in functions:
        first_argument = next(iter(inspect.signature(function).parameters))
        with pytest.raises(TfreqError, match=f"no argument `block`.*: {first_argument}"):
            function("unused", block=[["i1"]])
    with pytest.raises(TfreqError, match=r"`moved`.*columns, where, bindings\.$"):
        model.predict("unused", moved={})
    with pytest.raises(TfreqError, match=r"missing a required argument: 'histories'"):
        model.recommend(history=[["i1"]])
