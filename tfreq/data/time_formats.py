"""Infers the format of a column of written times, and converts it to Unix seconds in SQL."""

import dataclasses
from collections.abc import Mapping

import duckdb
import numpy as np
import pyarrow as pa

from tfreq.data.time_zones import ZONE_PATTERN, Zones, resolve_zones
from tfreq.errors import BadValueError

TIME_OF_DAY_FORMATS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
# A column must fit one of these throughout. Separators are made spaces before they are tried.
DATE_ORDERS = {
    "year first": ("%y %m %d", "%Y %m %d"),
    "day first": ("%d %m %y", "%d %m %Y", "%d %b %y", "%d %b %Y", "%d %B %Y"),
    "month first": ("%m %d %y", "%m %d %Y", "%b %d %Y", "%B %d %Y"),
}
# These are unambiguous in any column: a four-digit year first, basic ISO 8601, asctime and Apache.
UNAMBIGUOUS_FORMATS = (
    *(f"%Y %m %d{time_of_day}" for time_of_day in TIME_OF_DAY_FORMATS),
    *("%Y%m%dT%H%M%S", "%b %d %H:%M:%S %Y", "%d %b %Y:%H:%M:%S"),
)
# No other letters are allowed, because DuckDB's cast would guess at a zone, or ignore "PM".
ISO_PATTERN = r"\d{4}-[^A-Za-z]*(T[^A-Za-z]*)?Z?"
WEEKDAY_PATTERN = r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+"
# What databases write for an unset time. It is read as 0, which the outlier rule then drops.
PLACEHOLDER_PATTERN = r"(0000-00-00|0001-01-01|0?1[/.]0?1[/.]0001).*|-?infinity|0|-1"
# strptime's %Y reads "24" as the year 24. This is the year 1019.
MIN_SECONDS = -3e10


@dataclasses.dataclass(frozen=True)
class TextFormat:
    """The format of a column whose times are written as text.

    Attributes:
        time_format, year: As in `Source`. With `time_format`, no other format is tried.
        date_order: The key of `DATE_ORDERS` that is tried after ISO 8601.
        zones: The time zones that the column has.
    """

    time_format: str | None = None
    year: int | None = None
    date_order: str | None = None
    zones: Zones = dataclasses.field(default_factory=dict)

    def build_seconds_sql(self, text: str) -> str:
        """Returns SQL that parses the string expression `text` in this format as Unix seconds.

        A placeholder for an unset timestamp, such as "0000-00-00", gives 0. Any other unreadable
        string, or a date before the year 1019, gives NULL.
        """
        if self.time_format:
            options = [f"epoch({self._build_timestamp_sql(text)})"]
        else:
            options = [f"epoch({_build_iso_sql(text, 'timestamptz')})"]
        if self.zones.keys() - {""}:
            options.append(self._build_zoned_seconds_sql(text))
        elif self.date_order:
            options.append(f"epoch({self._build_timestamp_sql(text)})")
        seconds = f"nullif(greatest(coalesce({', '.join(options)}), {MIN_SECONDS}), {MIN_SECONDS})"
        is_placeholder = f"regexp_full_match({text}, '{PLACEHOLDER_PATTERN}')"
        return f"coalesce({seconds}, if({is_placeholder}, 0, null))"

    def parse_texts(self, connection: duckdb.DuckDBPyConnection, texts: pa.Array) -> np.ndarray:
        """Parses each timestamp string of `texts` in this format, and returns its Unix seconds.

        A placeholder such as "0000-00-00" gives 0, and any other unreadable string gives NaN.
        """
        seconds = f"coalesce({self.build_seconds_sql('text')}, 'nan'::double) as seconds"
        relation = connection.from_arrow(pa.table({"text": texts})).project(seconds)
        return np.asarray(relation.fetchnumpy()["seconds"])

    def _build_zoned_seconds_sql(self, text: str) -> str:
        """Returns SQL that converts a timestamp string with an optional time zone to Unix seconds.

        `text` is the SQL expression of the string. `self.zones` maps each known zone to a UTC
        offset or an IANA name. A timestamp without a zone is in UTC, and an unknown zone gives
        NULL.
        """
        local = self._build_timestamp_sql(f"if(parts.head = '', {text}, parts.head || parts.tail)")
        names = {
            zone: _quote_literal(value)
            for zone, value in self.zones.items()
            if isinstance(value, str)
        }
        if names:
            local = f"timezone(coalesce({_build_zone_lookup_sql(names)}, 'UTC'), {local})"
        offsets = {zone: "0" if zone in names else str(value) for zone, value in self.zones.items()}
        seconds = f"epoch({local}) - {_build_zone_lookup_sql({'': '0', **offsets})}"
        return f"list_transform([{_build_time_zone_split_sql(text)}], lambda parts: {seconds})[1]"

    def _build_timestamp_sql(self, text: str) -> str:
        """Returns SQL that parses the expression `text` as a timestamp without a zone, or NULL.

        It uses the `strptime` pattern `time_format`, with `year`, if that is set. Otherwise it
        tries ISO 8601 and, if `date_order` (such as "day first") is set, that order's formats and
        `UNAMBIGUOUS_FORMATS`.
        """
        if self.time_format and self.year:
            format_with_year = _quote_literal(f"%Y {self.time_format}")
            return f"try_strptime('{self.year:d} ' || {text}, {format_with_year})"
        if self.time_format:
            return f"try_strptime({text}, {_quote_literal(self.time_format)})"
        iso = _build_iso_sql(text, "timestamp")
        if not self.date_order:
            return iso
        spaced = f"regexp_replace({text}, '{WEEKDAY_PATTERN}', '')"
        spaced = rf"regexp_replace({spaced}, '[-/,]\s*|\.(\s|$)', ' ', 'g')"
        spaced = rf"trim(regexp_replace({spaced}, '^(\d+)\.(\d+)\.', '\1 \2 '))"
        formats = [
            date + time_of_day
            for date in DATE_ORDERS[self.date_order]
            for time_of_day in TIME_OF_DAY_FORMATS
        ]
        format_list = ", ".join(map(_quote_literal, [*formats, *UNAMBIGUOUS_FORMATS]))
        return f"coalesce({iso}, try_strptime({spaced}, [{format_list}]))"


def infer_text_format(
    connection: duckdb.DuckDBPyConnection,
    texts: pa.Array,
    time_format: str | None = None,
    year: int | None = None,
) -> tuple[TextFormat, np.ndarray]:
    """Infers the format of the timestamp strings `texts`, and parses them.

    Returns the format and the Unix seconds of each text, with NaN if it is unreadable. Unless the
    `strptime` pattern `time_format` is given, it tries ISO 8601, and then the date order (year, day
    or month first) that reads the most texts. `year` is for a `time_format` without one.

    Raises:
        BadValueError: If two date orders read equally many texts, and give different times.
    """
    text_format = TextFormat(time_format, year)
    seconds = text_format.parse_texts(connection, texts)
    if np.isfinite(seconds).all():
        return text_format, seconds
    zones = resolve_zones(connection, _find_zones(connection, texts))
    if zones.keys() - {""}:
        text_format = dataclasses.replace(text_format, zones=zones)
        seconds = text_format.parse_texts(connection, texts)
    if time_format or np.isfinite(seconds).all():
        return text_format, seconds
    formats = {order: dataclasses.replace(text_format, date_order=order) for order in DATE_ORDERS}
    results = {
        order: candidate.parse_texts(connection, texts) for order, candidate in formats.items()
    }
    readable_counts = {order: np.isfinite(result).sum() for order, result in results.items()}
    best_order = max(readable_counts, key=readable_counts.__getitem__)
    for order, result in results.items():
        differs = np.abs(result - results[best_order]) > 0
        if readable_counts[order] == readable_counts[best_order] and differs.any():
            raise BadValueError(
                texts[np.argmax(differs)].as_py(),
                f"could be {best_order} or {order}, and the other dates fit both. Give the "
                'format, as in --set \'Source.time_format = "%d/%m/%Y %H:%M"\' or "%m/%d/%Y".',
            )
    return formats[best_order], results[best_order]


def describe_unreadable_text(
    connection: duckdb.DuckDBPyConnection, text: str, text_format: TextFormat
) -> str:
    """Returns the error text that explains why the timestamp `text` could not be parsed.

    It reports either an unknown time zone or an unknown format, with the fix, and continues a
    sentence whose subject is the value.
    """
    (zone,) = _find_zones(connection, pa.array([text]))
    if zone and zone not in text_format.zones:
        return (
            f"has the time zone {zone!r}, which is ambiguous or unknown. Write an offset such as "
            "-06:00, or a name such as America/Chicago. To read the times as UTC, put the zone "
            f"into the format, as in --set 'Source.time_format = \"%Y-%m-%d %H:%M:%S {zone}\"'."
        )
    return (
        "is not a time in a known format, or its format differs from that of the other rows. "
        "Correct it, or set the format, as in --set 'Source.time_format = \"%d/%m/%Y %H:%M\"'. "
        "Use %y for a two-digit year."
    )


def _find_zones(connection: duckdb.DuckDBPyConnection, texts: pa.Array) -> list[str]:
    """Returns the distinct time zones written in `texts`, with "" for a text without one."""
    relation = connection.from_arrow(pa.table({"text": texts}))
    rows = relation.project(f"({_build_time_zone_split_sql('text')}).zone").distinct().fetchall()
    return [zone for (zone,) in rows]


def _build_time_zone_split_sql(text: str) -> str:
    """Returns SQL that splits the timestamp expression `text` around its time zone.

    The result is a struct of `head` (the date and time of day), `zone`, and `tail` (a year that
    follows the zone). An absent part is "".
    """
    return f"regexp_extract({text}, '{ZONE_PATTERN}', ['head', 'zone', 'tail'])"


def _build_zone_lookup_sql(values: Mapping[str, str]) -> str:
    """Returns a SQL CASE expression that maps a time zone string to its entry in `values`.

    `values` maps zones to SQL expressions, and any other zone gives NULL. The enclosing SQL must
    provide the zone as the struct field `parts.zone`.
    """
    cases = " ".join(f"when {_quote_literal(zone)} then {value}" for zone, value in values.items())
    return f"(case parts.zone {cases} end)"


def _build_iso_sql(text: str, sql_type: str) -> str:
    """Returns SQL that casts `text` to `sql_type` if it is in ISO 8601, or gives NULL."""
    return f"if(regexp_full_match({text}, '{ISO_PATTERN}'), try_cast({text} as {sql_type}), null)"


def _quote_literal(text: str) -> str:
    """Returns `text` as a SQL string literal."""
    return str(duckdb.ConstantExpression(text))
