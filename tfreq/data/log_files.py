"""A log in one file, for the shards of prepared data and for the readers' cache."""

from tfreq.data.array_files import read_arrays, write_arrays
from tfreq.data.features import Feature
from tfreq.data.log import Column, InteractionLog
from tfreq.data.timeline import flatten_versioned_columns, pop_versioned_columns

# The names of the arrays. Each column of the log's rows is stored under its name too.
_USERS = "users"
_ITEMS = "items"
_FEATURE_VALUES = "values {}"
_FEATURE_CODES = "codes {}"
# The fields of a log that the metadata lists. Their order is stored, and their names are not.
_STORED_FIELDS = (
    "read_row_count",
    "dropped_row_counts",
    "notes",
    "blank_fraction",
    "uses_file_order",
    "side_table_features",
    "decisions",
)


def write_log(path: str, log: InteractionLog, compression: str = "zstd") -> int:
    """Writes the interaction `log` atomically to the Arrow file `path`, and returns its CRC-32."""
    arrays = {_USERS: log.users, _ITEMS: log.items, **log.rows}
    for feature, column in log.features.items():
        arrays[_FEATURE_VALUES.format(feature.name)] = column.values
        arrays[_FEATURE_CODES.format(feature.name)] = column.codes
    arrays |= flatten_versioned_columns(log.item_versions)
    metadata = {
        # The fields of a feature are settings, so their names are fixed.
        "features": [feature.to_arguments() for feature in log.features],
        "log": [getattr(log, name) for name in _STORED_FIELDS],
    }
    return write_arrays(path, arrays, metadata, compression)


def read_log(path: str) -> InteractionLog:
    """Reads the log that `write_log` wrote to `path`. Its arrays may be read-only."""
    arrays, metadata = read_arrays(path)
    users = arrays.pop(_USERS)
    items = arrays.pop(_ITEMS)
    features = {}
    for settings in metadata["features"]:
        feature = Feature(**settings)
        values = arrays.pop(_FEATURE_VALUES.format(feature.name))
        codes = arrays.pop(_FEATURE_CODES.format(feature.name))
        features[feature] = Column(values, codes)
    item_versions = pop_versioned_columns(arrays)
    # Early files of format 1 end before the decisions.
    stored_fields = dict(zip(_STORED_FIELDS, metadata["log"], strict=False))
    return InteractionLog(
        users, items, rows=arrays, features=features, item_versions=item_versions, **stored_fields
    )
