"""Which rows a model has trained on, so that none of them is ever scored as a test row."""

import dataclasses

import numpy as np
import pyarrow as pa

from tfreq.data import hashing
from tfreq.data.id_normalization import strip_zero_fraction
from tfreq.data.log import InteractionLog, RowRole
from tfreq.errors import TfreqError


@dataclasses.dataclass(frozen=True)
class TrainedRows:
    """The record of the rows that a model has seen. Its times are None for a log without times.

    Attributes:
        end_time: The time of the newest of these rows.
        row_hashes: Their sorted hashes. None if they are exactly the rows up to `end_time`.
        log_end_time: The time of the newest row of the whole log, held-out rows included.
        split_after: If only the rows after some time were split, that time.
        is_refit: Whether the validation and test rows were trained on too.
        with_validation: These rows and the validation rows, if a reranker was fitted on those.
        learned: The rows that the weights were trained on, if those are fewer than the rows that
            the counts were taken from. That is so after a warm start that kept its parent.
    """

    end_time: float | None = None
    row_hashes: np.ndarray | None = None
    log_end_time: float | None = None
    split_after: float | None = None
    is_refit: bool = False
    with_validation: "TrainedRows | None" = None
    learned: "TrainedRows | None" = None

    def get_learned_rows(self) -> "TrainedRows":
        """Returns the record of the log rows that the model's weights were trained on.

        It is `self`, unless the item statistics were later refreshed from more rows. A warm start
        treats the log rows after the result's `end_time` as new data.
        """
        return self.learned or self

    def compute_trained_mask(self, log: InteractionLog) -> np.ndarray:
        """Returns a mask of the rows of `log` that the model may have trained on.

        A log row matches if its timestamp is at most `end_time` and its hash is in `row_hashes`. If
        only one of the two tests is possible, that one decides.

        Raises:
            TfreqError: If there are neither row hashes nor times to decide by.
        """
        is_old = None
        if self.end_time is not None and "time" in log.rows:
            is_old = log.rows["time"] <= self.end_time
        if self.row_hashes is not None:
            has_hash = hashing.is_in(hash_rows(log), self.row_hashes)
            if strip_zero_fraction(log.users) != log.users:
                # Earlier releases hashed such user ids as they were written.
                has_hash |= hashing.is_in(_hash_rows_with_users(log, log.users), self.row_hashes)
            return has_hash if is_old is None else has_hash & is_old
        if is_old is None:
            raise TfreqError(
                "The model may have been trained on rows of this log, and its score would then be "
                "too high. To tell, both this log and the run's own need a time column."
            )
        return is_old


def hash_rows(log: InteractionLog) -> np.ndarray:
    """Hashes each log row by its user, its item, and the number of earlier rows with that pair.

    The hash also covers whether the row can be a target, and the history of a pre-joined example. A
    pre-joined example is a log row that comes with its own history.

    The user `7.0` counts as `7`. A reader keeps that suffix if any id of the log is not a number,
    and a run stores no user ids to align with. Item ids must already be aligned with the run's.
    """
    return _hash_rows_with_users(log, strip_zero_fraction(log.users))


def _hash_rows_with_users(log: InteractionLog, user_ids: pa.Array) -> np.ndarray:
    """Returns a hash that identifies each row of `log`, with `user_ids` in place of `log.users`.

    It covers the user id, the item id, whether the row can be a target, the history of a pre-joined
    example, and the number of earlier rows that are equal in all of these. A pre-joined example is
    a log row that comes with its own history.
    """
    item_hashes = hashing.hash_strings(log.items)[log.rows["item"]]
    user_hashes = hashing.hash_strings(user_ids)[log.rows["user"]]
    columns = [user_hashes, item_hashes, log.get_role_mask(RowRole.TARGET)]
    if "window" in log.rows:
        is_event = log.get_role_mask(RowRole.HISTORY)
        columns.append(hashing.hash_histories(item_hashes, log.rows["window"], is_event))
    return hashing.hash_occurrences(hashing.hash_columns(*columns))
