"""Selecting a subset of a log's users, and concatenating logs of different users."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tfreq.data.log import MISSING, Column, InteractionLog


def select_users(log: InteractionLog, user_mask: np.ndarray) -> InteractionLog:
    """Returns the log of the users in `user_mask`, without the items and values of other users."""
    row_indices = np.flatnonzero(user_mask[log.rows["user"]])
    rows = {name: column.take(row_indices, axis=0) for name, column in log.rows.items()}
    new_user_indices = np.cumsum(user_mask, dtype="int32") - 1
    rows["user"] = new_user_indices[rows["user"]]
    items, rows["item"] = _drop_unused_values(log.items, rows["item"])
    features = {}
    for feature, (values, codes) in log.features.items():
        selection = user_mask if feature.name in log.side_table_features else row_indices
        features[feature] = _drop_unused_values(values, codes[selection])
    users = log.users.filter(user_mask)
    return dataclasses.replace(log, users=users, items=items, rows=rows, features=features)


def concat_logs(logs: Sequence[InteractionLog]) -> InteractionLog:
    """Concatenates logs that have no user in common. The metadata is that of the first."""
    first_log = logs[0]
    rows = {name: np.concatenate([log.rows[name] for log in logs]) for name in first_log.rows}
    user_offsets = np.cumsum([0, *(len(log.users) for log in logs)], dtype="int32")
    rows["user"] += np.repeat(user_offsets[:-1], [len(log) for log in logs])
    items, rows["item"] = _concat_columns([Column(log.items, log.rows["item"]) for log in logs])
    features = {
        feature: _concat_columns([log.features[feature] for log in logs])
        for feature in first_log.features
    }
    users = pa.concat_arrays([log.users for log in logs])
    return dataclasses.replace(first_log, users=users, items=items, rows=rows, features=features)


def _drop_unused_values(values: pa.Array, codes: np.ndarray) -> Column:
    """Returns the dictionary-encoded column without unused `values`, with `codes` renumbered."""
    is_used = np.zeros(len(values) + 1, dtype=bool)  # `MISSING` indexes the last entry
    is_used[codes] = True
    new_codes = np.cumsum(is_used, dtype="int32") - 1
    new_codes[MISSING] = MISSING
    return Column(values.filter(is_used[:-1]), new_codes[codes])


def _concat_columns(columns: Sequence[Column]) -> Column:
    """Concatenates `columns`, and merges their dictionaries of values."""
    encoded = pa.concat_arrays([column.values for column in columns]).dictionary_encode()
    boundaries = np.cumsum([len(column.values) for column in columns[:-1]], dtype=int)
    code_maps = np.split(encoded.indices.to_numpy(), boundaries)
    codes = [
        np.append(code_map, np.int32(MISSING))[column.codes]
        for code_map, column in zip(code_maps, columns, strict=True)
    ]
    return Column(encoded.dictionary, np.concatenate(codes))
