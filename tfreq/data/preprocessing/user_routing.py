"""Assigns rows to partitions by user, and spreads the rows of placeholder users over all."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data import hashing
from tfreq.data.log import MISSING
from tfreq.data.preprocessing.executors import Executor, RoutedTables, route_rows
from tfreq.data.readers.rules.heavy_users import UserCounts, summarize_users
from tfreq.data.readers.source import ReadingDecisions
from tfreq.data.readers.values.raw_values import parse_labels
from tfreq.data.vocabulary import is_in


def assign_partitions(
    batch: pa.Table, decisions: ReadingDecisions | None, partition_count: int
) -> np.ndarray:
    """Returns the partition index of each raw row in `batch`, from the hash of its user id.

    The rows of `decisions.anonymous_users`, ids that many visitors share, are spread over the
    partitions by a hash of their item and, in most logs, their timestamp.
    """
    users = batch["user"].combine_chunks()
    user = users.indices.to_numpy()
    partitions = hashing.hash_to_buckets(users.dictionary, partition_count)[user]
    if decisions and decisions.anonymous_users:
        is_anonymous = is_in(users.dictionary, decisions.anonymous_users)[user]
        hashes = _hash_anonymous_rows(batch.filter(is_anonymous), decisions)
        partitions[is_anonymous] = hashes % partition_count
    return partitions


def _hash_anonymous_rows(batch: pa.Table, decisions: ReadingDecisions) -> np.ndarray:
    """Returns a hash for each anonymous user's row, which selects its partition.

    If clicks are separate rows from their impressions, only the item is hashed, to keep them
    together. Otherwise the item and the time are, to keep duplicates together. Without timestamps,
    the row index replaces the time.
    """
    items = batch["item"].combine_chunks()
    item_hashes = hashing.hash_strings(items.dictionary)[items.indices.to_numpy()]
    if decisions.row_pairs == "clicks":
        return item_hashes
    if "time" not in batch.column_names:
        return hashing.hash_columns(item_hashes, np.arange(len(batch)))
    text_hashes = hashing.hash_strings(batch["time"].combine_chunks().fill_null(""))
    return hashing.hash_columns(item_hashes, text_hashes, batch["time number"].to_numpy())


def count_user_rows[T](
    executor: Executor,
    read_batches: Callable[[T], Iterable[pa.Table]],
    tasks: Sequence[T],
    group_count: int,
) -> UserCounts | None:
    """Counts the rows and clicks of each user of a labeled log. None means that it has no rows.

    Only sums are shuffled, so no process holds all rows of a user.
    """
    route = functools.partial(_route_user_counts, read_batches, group_count)
    summaries = executor.shuffle_tables(
        tasks, route, _summarize_user_counts, group_count=group_count
    )
    return functools.reduce(operator.add, summaries.values()) if summaries else None


def _route_user_counts[T](
    read_batches: Callable[[T], Iterable[pa.Table]], group_count: int, task: T
) -> RoutedTables:
    """Yields `(shuffle group, table)` with each user's row and click counts, for each batch.

    The batches are those of `read_batches(task)`, and the hash of the user id selects the group.
    """
    for batch in read_batches(task):
        if not len(batch):
            continue
        users = batch["user"].combine_chunks()
        labels = pc.dictionary_encode(batch["label"].combine_chunks())
        label_codes = labels.indices.fill_null(MISSING).to_numpy()
        is_click = np.append(parse_labels(labels.dictionary) > 0, False)[label_codes]
        user = users.indices.to_numpy()
        columns = {
            "user": users.dictionary,
            "row_count": np.bincount(user, minlength=len(users.dictionary)),
            "click_count": np.bincount(user[is_click], minlength=len(users.dictionary)),
        }
        yield from route_rows(
            pa.table(columns), hashing.hash_to_buckets(users.dictionary, group_count)
        )


def _summarize_user_counts(group: int, table: pa.Table) -> UserCounts:
    """Sums the partial row and click counts in `table` by user, for one shuffle group.

    Returns a mergeable summary, which is used to detect ids that many anonymous visitors share.
    """
    sums = table.group_by("user").aggregate([("row_count", "sum"), ("click_count", "sum")])
    return summarize_users(
        ids=sums["user"].combine_chunks(),
        row_counts=sums["row_count_sum"].to_numpy(),
        click_counts=sums["click_count_sum"].to_numpy(),
    )
