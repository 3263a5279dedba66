"""The sample of users that every worker holds. Validation, the test and the report use it."""

from collections.abc import Mapping, Sequence

import numpy as np

from tfreq.data.examples.split_assigner import subsample_users
from tfreq.data.log import InteractionLog, Split
from tfreq.data.preprocessing.directories import (
    KEY_COLUMN,
    SPLIT_COLUMN,
    StageDirectory,
    get_stored_assignment,
)
from tfreq.data.preprocessing.user_subsets import concat_logs, select_users

SAMPLE_FILE = "sample.arrays"


def sample_users(
    stage: StageDirectory, partitions: Sequence[int], held_out_counts: Mapping[Split, int]
) -> InteractionLog:
    """Returns the log of a subset of the users, which is kept in memory for evaluation.

    It has whole partitions up to the first one with a training row, and then random users of later
    partitions.

    Args:
        held_out_counts: Users are added until each held-out split has this many samples.
    """
    logs = []
    missing_counts = {Split.TRAIN: 1, **held_out_counts}
    for partition in partitions:
        log, _ = stage.read_partition(partition)
        if missing_counts[Split.TRAIN] <= 0:
            row_counts = {split: missing_counts[split] for split in held_out_counts}
            log = _sample_held_out_users(log, row_counts)
        logs.append(log)
        for split in missing_counts:
            missing_counts[split] -= int(np.sum(log.rows[SPLIT_COLUMN] == split))
        if max(missing_counts.values()) <= 0:
            break
    sample = concat_logs(logs)
    del sample.rows[KEY_COLUMN]
    return sample


def _sample_held_out_users(log: InteractionLog, row_counts: Mapping[Split, int]) -> InteractionLog:
    """Returns the log of random users who have about `row_counts` rows in each held-out split.

    Users are drawn separately for validation and test. Held-out log rows that were not drawn are
    removed from their split, in `log` itself, because scoring them would favor heavy users.
    """
    users = log.rows["user"]
    assignment = get_stored_assignment(log.rows)
    is_drawn = np.zeros(len(log), dtype=bool)
    for split, row_count in row_counts.items():
        is_drawn |= subsample_users(users, assignment.splits == split, row_count)
    # The assignment's arrays are columns of `log`.
    is_unscored = assignment.held_out_mask & ~is_drawn
    assignment.splits[is_unscored] = Split.NONE
    assignment.vocabulary_mask[is_unscored] = False
    return select_users(log, np.bincount(users[is_drawn], minlength=len(log.users)) > 0)
