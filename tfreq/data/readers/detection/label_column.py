"""Detects columns that may hold the outcome of a row, but are not read as the label."""

import functools
import re
from collections.abc import Iterable

import pyarrow.compute as pc

from tfreq.data.readers.detection.column_names import (
    DEFAULT_COLUMN_NAMES,
    format_column_option,
    normalize_name,
)
from tfreq.data.readers.detection.column_statistics import Head, count_distinct
from tfreq.data.readers.detection.row_checks import RowCheck
from tfreq.data.readers.tables import Table, quote_identifier, quote_literal
from tfreq.data.readers.values.raw_values import LABELS

# Names of binary outcomes. Follow-up actions, such as `purchased` or `is_like`, are not among them:
# a row without one is still an interaction.
OUTCOME_PATTERN = re.compile(
    r"(is|was|has|had|did|if|user|item|ad|link|banner|binary)?"
    r"(click(s|ed|through|edthrough)?|clk|ctr|tap(s|ped)?|labels?|targets?|y|ytrue|groundtruth"
    r"|class|outcome|response|responded|reward|relevant|relevance|positive|feedback|engaged"
    r"|interacted|interaction|converted|conversions?|selected|chosen|accepted|success|rating"
    r"|viewed|watched|played|listened|opened|visited)"
    r"(flag|flg|label|ind|indicator|bool|yn|ornot|status|value)?"
)
CLICK_COUNT_PATTERN = re.compile(r"(n|num|nb|numberof|total)?clicks|(click|clk)s?(count|cnt|num)")
EVENT_TYPE_PATTERN = re.compile(
    r"(user)?(event|action|behaviou?r|interaction|activity|feedback|engagement|outcome|response)"
    r"(type|name|kind)?|type|kind|status|result"
)
# Event types that mean only that the item was displayed. `view` is not one: it is a page view.
IMPRESSION_PATTERN = (
    r"(.*[^a-z])?(impressions?|impr?|exposures?|exposed?)([^a-z].*)?|(ad|item|product)impression"
    r"|(no|non|not|un)[-_ ]?click(ed)?|view_item_list|product list viewed"
)
# These mean the same only in a column that also has clicks: `show` may be a TV show.
DISPLAY_PATTERN = r"(.*[^a-z])?(shown?|display(ed)?|served|recommended|skip(ped)?|ignored?)"
CLICK_PATTERN = r"(.*[^a-z])?(click(s|ed)?|tap(ped)?)([^a-z].*)?"
FALSE_WORDS = "0", "0.0", "0.00", "-1", "-1.0", "false", "f", "no", "n"
TRUE_WORDS = "1", "1.0", "1.00", "true", "t", "yes", "y"
MAX_EVENT_TYPE_COUNT = 50
MAX_NON_CLICK_FRACTION = 0.01
# A count may also describe the clicks before a purchase, and is then rarely 0.
MAX_ZERO_COUNT_FRACTION = 0.1


def build_label_checks(head: Head, label: str | None, unused_columns: list[str]) -> list[RowCheck]:
    """Builds validation checks that detect an overlooked or ambiguous click label column.

    The checks run over all table rows later. With a `label` column, each of `unused_columns` that
    is binary and has a default label name, such as `clicked`, must agree with it. Without one,
    every row is read as a click, so unused columns such as `converted`, `num_clicks` or
    `event_type` must mark few rows as non-clicks. `head` has each column's values in the table's
    first rows.
    """
    if label:
        names = [
            name
            for name in unused_columns
            if normalize_name(name) in DEFAULT_COLUMN_NAMES["label"].split()
        ]
        return [
            _build_conflict_check(label, name)
            for name in names
            if _is_binary(_get_distinct_values(head, name))
        ]
    outcomes = [name for name in unused_columns if _is_outcome(head, name)]
    checks = [_build_outcome_check(head, name, outcomes) for name in outcomes]
    return checks + [
        check for name in unused_columns if (check := _build_event_type_check(head, name))
    ]


def _get_distinct_values(head: Head, column: str) -> list[str]:
    """Returns the distinct non-null values of `column` in `head`, the table's first rows."""
    return list(pc.unique(head[column]).drop_null().to_pylist())


def _is_binary(values: list[str]) -> bool:
    """Returns whether `values` is non-empty and has only boolean tokens, as 1, 0, yes or false."""
    return bool(values) and all(value.lower() in (*FALSE_WORDS, *TRUE_WORDS) for value in values)


def _is_outcome(head: Head, column: str) -> bool:
    """Returns whether `column` looks like a label (an outcome): a flag or a click count.

    A flag has a name such as `clicked` or `converted` and boolean values in `head`, the table's
    first rows. A count has a name such as `num_clicks` and non-negative integers.
    """
    if CLICK_COUNT_PATTERN.fullmatch(normalize_name(column)):
        values = _get_distinct_values(head, column)
        if values and all(re.fullmatch(r"\d+(\.0+)?", value) for value in values):
            return True
    if not OUTCOME_PATTERN.fullmatch(normalize_name(column)):
        return False
    return _is_binary(_get_distinct_values(head, column))


def _build_conflict_check(label: str, candidate: str) -> RowCheck:
    """Builds a check that the column `candidate` agrees with the column `label` in every row."""
    return RowCheck(
        columns=(label, candidate),
        build_condition=_build_conflict_condition,
        message=(
            f"{label} and {candidate} differ, and both are candidates for the label column. Pass "
            f"{format_column_option('label', label)} or {format_column_option('label', candidate)}."
        ),
        max_fraction=0,
    )


def _build_outcome_check(head: Head, column: str, candidates: list[str]) -> RowCheck:
    """Builds a check that rejects an unlabeled log if the label-like `column` is often 0 or false.

    Those rows would be read as clicks. The limit is `MAX_NON_CLICK_FRACTION` of the rows for a
    binary column, and `MAX_ZERO_COUNT_FRACTION` for a click count. Empty values count too if
    `head`, the first rows, has no false value. The error lists `candidates` as possible label
    columns.
    """
    values = _get_distinct_values(head, column)
    if _is_binary(values):
        advice = f"If it says whether the item was clicked, pass {_format_label_option(column)}."
        max_fraction = MAX_NON_CLICK_FRACTION
    else:
        advice = (
            f'To keep only the clicks, pass --where "{_format_identifier(column)} > 0". To train '
            f"on non-clicks too, replace the counts by 1 and pass {_format_label_option(column)}."
        )
        max_fraction = MAX_ZERO_COUNT_FRACTION
    # As in a label column, a blank means "not clicked" where the only value is 1.
    is_blank_false = not any(value.lower() in FALSE_WORDS for value in values)
    return RowCheck(
        columns=(column,),
        build_condition=functools.partial(_build_false_condition, is_blank_false=is_blank_false),
        message=(
            f"{column} is 0, false or blank. The log has no label column, so these rows would be "
            f"read as clicks. The candidates for the label column are: {', '.join(candidates)}. "
            f"{advice} If every row is an interaction, pass --column label= with no name."
        ),
        max_fraction=max_fraction,
    )


def _build_event_type_check(head: Head, column: str) -> RowCheck | None:
    """Builds a check that rejects an unlabeled log if `column` marks many rows as impressions.

    Those rows would be read as clicks. The limit is `MAX_NON_CLICK_FRACTION` of the rows. The
    result is None unless `column` has a name such as `event_type`, or has in `head`, the first
    rows, at most `MAX_EVENT_TYPE_COUNT` values that include both an impression and a click.
    """
    is_event_type = bool(EVENT_TYPE_PATTERN.fullmatch(normalize_name(column)))
    if count_distinct(head[column]) > MAX_EVENT_TYPE_COUNT and not is_event_type:
        return None
    values = _get_distinct_values(head, column)
    impressions = _filter_matches(values, IMPRESSION_PATTERN)
    clicks = [value for value in _filter_matches(values, CLICK_PATTERN) if value not in impressions]
    if not is_event_type and not (impressions and clicks):
        return None
    if clicks:
        impressions += _filter_matches(values, DISPLAY_PATTERN)
    # In a file that is sorted by event type, the first rows may have only one of the types.
    words = {"impression", "impressions", *(value.lower() for value in impressions)}
    impressions = impressions or ["impression"]
    return RowCheck(
        columns=(column,),
        build_condition=functools.partial(_build_word_condition, words=sorted(words)),
        message=(
            f"{column} is {' or '.join(map(repr, impressions))}. The log has no label column, so "
            f"these rows would be read as clicks. "
            f"{_format_event_type_advice(column, values, impressions)} If every row is an "
            "interaction, pass --column label= with no name."
        ),
        max_fraction=MAX_NON_CLICK_FRACTION,
    )


def _format_event_type_advice(column: str, values: list[str], impressions: list[str]) -> str:
    """Returns the part of an error message that says how to handle a log's impression rows.

    It gives the `--where` option that drops them and, if the event types can be parsed as labels,
    the `--column` option that reads them as non-clicks.

    Args:
        values: The distinct event types in `column`.
        impressions: The event types that mean an item was only displayed.
    """
    identifier = _format_identifier(column)
    advice = f'To drop them, pass --where "{identifier} not in ({_format_literals(impressions)})".'
    if any(LABELS.get(value.lower()) != 0 for value in impressions):
        return advice
    clicks = [value for value in values if LABELS.get(value.lower()) == 1]
    options = _format_label_option(column)
    if set(values) - {*impressions, *clicks}:
        if not clicks:
            return advice
        options += f' --where "{identifier} in ({_format_literals([*impressions, *clicks])})"'
    return f"To read them as non-clicks, pass {options}. {advice}"


def _filter_matches(values: list[str], pattern: str) -> list[str]:
    """Returns the `values` whose lowercase form fully matches the regex `pattern`."""
    return [value for value in values if re.fullmatch(pattern, value.lower())]


def _format_label_option(column: str) -> str:
    """Returns the command-line option that makes `column` the label."""
    return format_column_option("label", column)


def _format_identifier(column: str) -> str:
    """Returns `column` as an SQL name for a double-quoted `--where "..."` shell argument.

    A name that is not a plain identifier is put in backslash-escaped double quotes.
    """
    return column if column.isidentifier() else quote_identifier(column).replace('"', '\\"')


def _format_literals(values: Iterable[str]) -> str:
    """Returns `values` as a comma-separated list of SQL string literals."""
    return ", ".join(map(quote_literal, values))


def _build_word_condition(table: Table, column: str, words: Iterable[str]) -> str:
    """Returns SQL that tests whether `column` is one of the lowercase `words`.

    The value is trimmed and lowercased first. `table` is ignored.
    """
    value = f"lower(trim({quote_identifier(column)}::varchar))"
    return f"list_contains([{_format_literals(words)}], {value})"


def _build_false_condition(table: Table, column: str, is_blank_false: bool) -> str:
    """Returns SQL that tests whether `column` is false, or empty if `is_blank_false`.

    False is any of `FALSE_WORDS`, such as 0, -1 or `no`. `column` belongs to `table`.
    """
    condition = _build_word_condition(table, column, FALSE_WORDS)
    return (
        f"{condition} or {table.build_value_sql(column)} is null" if is_blank_false else condition
    )


def _build_conflict_condition(table: Table, label: str, candidate: str) -> str:
    """Returns SQL that tests whether exactly one of the columns `label` and `candidate` is true.

    A value such as 1, `yes` or `click` is true, and any other or an empty value is false.
    """
    words = [*TRUE_WORDS, *(word for word, value in LABELS.items() if value)]
    label_is_true = _build_word_condition(table, label, words)
    candidate_is_true = _build_word_condition(table, candidate, words)
    return f"({label_is_true} is true) != ({candidate_is_true} is true)"
