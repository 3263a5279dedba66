"""The time zone of a written time: an offset, an abbreviation or an IANA name."""

import re
from collections.abc import Sequence

import duckdb

# Splits a text into the part up to the time of day, the zone, and a year that follows the zone.
ZONE_PATTERN = (
    r"(?i)^(.*?(?:\d:\d\d(?::\d\d(?:\.\d+)?)?|\dT\d{6})(?:\s*[ap]m\b)?)"
    r"\s*([-+a-z(].*?)??(\s\d{4})?$"
)
# An offset takes precedence over a name that follows it, as in "GMT+0100 (CET)" or "-0500 EST".
OFFSET_PATTERN = re.compile(
    r"(?:(?:GMT|UTC?) ?)?([-+])([01]?\d|2[0-3]):?([0-5]\d)?(?: ?[(\[].*| [A-Z]+| [-+]\d+)?"
)
# Hours east of UTC. Abbreviations with several common meanings, such as IST, are left out.
ABBREVIATION_HOURS = {
    **{"": 0, "Z": 0, "UT": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2},
    **{"EET": 2, "EEST": 3, "MSK": 3, "WAT": 1, "CAT": 2, "SAST": 2, "EAT": 3, "PKT": 5},
    **{"ICT": 7, "WIB": 7, "HKT": 8, "SGT": 8, "MYT": 8, "PHT": 8, "JST": 9, "KST": 9},
    **{"AWST": 8, "ACST": 9.5, "ACDT": 10.5, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13},
    **{"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7},
    **{"AKST": -9, "AKDT": -8, "HST": -10, "ADT": -3, "BRT": -3},
}
# An ambiguous abbreviation is resolved if the column also has that of the region's other season.
SEASONAL_HOURS = {"CST": ("CDT", -6), "AST": ("ADT", -4), "BST": ("GMT", 1)}
REGION_NAMES = {
    "ET": "America/New_York",
    "CT": "America/Chicago",
    "MT": "America/Denver",
    "PT": "America/Los_Angeles",
}

# Maps each zone as it is written to its offset in seconds, or to its IANA name.
type Zones = dict[str, float | str]


def resolve_zones(connection: duckdb.DuckDBPyConnection, written_zones: Sequence[str]) -> Zones:
    """Maps each time zone string, such as "+01:00" or "EST", to a UTC offset or an IANA name.

    Offsets are in seconds, and an unknown zone is left out. `written_zones` are all zones of one
    column: an ambiguous one such as CST is resolved only if its seasonal counterpart (CDT) is
    there.
    """
    normalized = {zone: re.sub(r"^\((.*)\)$", r"\1", zone).upper() for zone in written_zones}
    names = set(normalized.values())
    definitions: Zones = {name: 3600 * hours for name, hours in ABBREVIATION_HOURS.items()}
    for name, (other_season, hours) in SEASONAL_HOURS.items():
        if other_season in names:
            definitions[name] = 3600 * hours
    definitions |= REGION_NAMES
    for name in names:
        if match := OFFSET_PATTERN.fullmatch(name):
            seconds = 3600 * int(match[2]) + 60 * int(match[3] or 0)
            definitions[name] = -seconds if match[1] == "-" else seconds
    if names - definitions.keys():
        # ICU also lists abbreviations, with meanings such as Bangladesh for BST.
        rows = connection.sql("select name from pg_timezone_names() where len(name) > 3").fetchall()
        definitions |= {name.upper(): name for (name,) in rows}
    return {zone: definitions[name] for zone, name in normalized.items() if name in definitions}
