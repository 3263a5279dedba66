"""User ids with far more rows than all others: crawlers, and placeholders for anonymous users."""

import collections
import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tfreq.data.log import InteractionLog
from tfreq.data.vocabulary import is_in

# A log with fewer users does not show which of them are outliers.
MIN_USER_COUNT = 20
# A heavy user has this many rows, this fraction of all rows, and this multiple of the rows of the
# user at the 95th percentile.
MIN_ROW_COUNT = 100
MIN_ROW_FRACTION = 0.02
MIN_PERCENTILE_RATIO = 8
# A placeholder has this fraction of all rows, or an id that matches this pattern.
MIN_PLACEHOLDER_FRACTION = 0.2
PLACEHOLDER_ID_PATTERN = re.compile(
    r"(?i)[-0_?]+|-1|-9+|\W*(anon(ymous)?|guest|unknown|not.?set)\W*"
)
# People are behind a placeholder, so its click rate is within this factor of the other users'.
MAX_CLICK_RATE_RATIO = 20


@dataclasses.dataclass(frozen=True)
class UserCounts:
    """The rows of each user, summarized so that those of disjoint sets of users add up.

    Attributes:
        histogram: The number of users, by their number of rows.
        click_count: The clicks of all users.
        largest_users: By id, the numbers of rows and of clicks of each user who may be heavy.
    """

    histogram: collections.Counter[int]
    click_count: int
    largest_users: dict[str, tuple[int, int]]

    def __add__(self, other: "UserCounts") -> "UserCounts":
        """Returns the counts of two disjoint sets of users together."""
        return UserCounts(
            histogram=self.histogram + other.histogram,
            click_count=self.click_count + other.click_count,
            largest_users=self.largest_users | other.largest_users,
        )


def summarize_users(ids: pa.Array, row_counts: np.ndarray, click_counts: np.ndarray) -> UserCounts:
    """Summarizes per-user row and click counts, to detect crawlers and shared anonymous ids.

    Returns:
        A histogram of the log rows per user, the total number of clicks, and a map from id to (row
        count, click count) for the users with at least `MIN_ROW_COUNT` rows and `MIN_ROW_FRACTION`
        of all rows.
    """
    is_large = row_counts >= max(MIN_ROW_COUNT, MIN_ROW_FRACTION * row_counts.sum())
    largest_users = {
        ids[index].as_py(): (int(row_counts[index]), int(click_counts[index]))
        for index in np.flatnonzero(is_large)
    }
    return UserCounts(_build_histogram(row_counts), int(click_counts.sum()), largest_users)


def _build_histogram(row_counts: np.ndarray) -> collections.Counter[int]:
    """Maps each positive value of the per-user `row_counts` to the number of users with it."""
    sizes, user_counts = np.unique(row_counts[row_counts > 0], return_counts=True)
    return collections.Counter(dict(zip(sizes.tolist(), user_counts.tolist(), strict=True)))


def _compute_heavy_threshold(histogram: collections.Counter[int], total_row_count: int) -> float:
    """Returns the row count from which a user is an outlier in activity, such as a crawler.

    It is the largest of `MIN_PERCENTILE_RATIO` times the 95th percentile, `MIN_ROW_FRACTION` of
    `total_row_count`, and `MIN_ROW_COUNT`. It is infinite with fewer than `MIN_USER_COUNT` users.
    `histogram` maps a row count to its number of users.
    """
    if histogram.total() < MIN_USER_COUNT:
        return np.inf
    sizes = sorted(histogram)
    cumulative_counts = np.cumsum([histogram[size] for size in sizes])
    rank = int(0.95 * (histogram.total() - 1))
    percentile = sizes[np.searchsorted(cumulative_counts, rank, side="right")]
    return max(MIN_PERCENTILE_RATIO * percentile, MIN_ROW_FRACTION * total_row_count, MIN_ROW_COUNT)


def find_heavy_users(log: InteractionLog, total_row_count: int) -> np.ndarray:
    """Returns a mask over `log.users` of the users whose number of log rows is an outlier.

    Such a user has at least `MIN_ROW_COUNT` rows, `MIN_PERCENTILE_RATIO` times the 95th percentile,
    and `MIN_ROW_FRACTION` of `total_row_count`, which includes the other partitions' rows. A log
    with fewer than `MIN_USER_COUNT` users has none.
    """
    row_counts = np.bincount(log.rows["user"], minlength=len(log.users))
    return row_counts >= _compute_heavy_threshold(_build_histogram(row_counts), total_row_count)


def find_placeholders(counts: UserCounts) -> list[str]:
    """Returns the user ids of a labeled log that many anonymous people seem to share.

    Such an id has an outlying number of log rows (at least `MIN_ROW_COUNT`, `MIN_ROW_FRACTION` of
    all, and `MIN_PERCENTILE_RATIO` times the users' 95th percentile), some unclicked rows, and a
    click rate within a factor `MAX_CLICK_RATE_RATIO` of the other users'. It also has
    `MIN_PLACEHOLDER_FRACTION` of all rows, or a name such as `0`, `-1` or `guest`.
    """
    total_row_count = sum(size * count for size, count in counts.histogram.items())
    threshold = _compute_heavy_threshold(counts.histogram, total_row_count)
    heavy_users = {
        name: (row_count, click_count)
        for name, (row_count, click_count) in counts.largest_users.items()
        if row_count >= threshold
    }
    if not heavy_users:
        return []
    other_row_count = total_row_count - sum(row_count for row_count, _ in heavy_users.values())
    other_click_count = counts.click_count - sum(clicks for _, clicks in heavy_users.values())
    other_click_rate = (other_click_count + 1) / (other_row_count + 2)
    placeholders = []
    for name, (row_count, click_count) in sorted(heavy_users.items()):
        rate_ratio = click_count / row_count / other_click_rate
        is_human = 1 / MAX_CLICK_RATE_RATIO <= rate_ratio <= MAX_CLICK_RATE_RATIO
        is_large = row_count >= MIN_PLACEHOLDER_FRACTION * total_row_count
        if (
            is_human
            and click_count < row_count
            and (is_large or PLACEHOLDER_ID_PATTERN.fullmatch(name))
        ):
            placeholders.append(name)
    return placeholders


def drop_crawlers(log: InteractionLog, placeholders: Sequence[str], total_row_count: int) -> None:
    """Drops the log rows of suspected crawlers, who would dominate training, in place.

    They have at least `MIN_ROW_COUNT` rows, `MIN_ROW_FRACTION` of all rows, and
    `MIN_PERCENTILE_RATIO` times the users' 95th percentile. A log with fewer than `MIN_USER_COUNT`
    users has none.

    Args:
        placeholders: The ids that anonymous users share, such as `guest`. They are kept.
        total_row_count: The number of rows in all partitions.
    """
    is_crawler = find_heavy_users(log, total_row_count) & ~is_in(log.users, placeholders)
    if is_crawler.any():
        names = ", ".join(map(repr, log.users.filter(is_crawler).to_pylist()))
        reason = (
            f"of users who look like crawlers ({names}); to keep them, set Source.crawlers = 'keep'"
        )
        log.drop_rows(is_crawler[log.rows["user"]], reason)


def split_placeholders(log: InteractionLog, placeholders: Sequence[str]) -> None:
    """Gives each row of a shared anonymous id, such as `guest`, a separate user, in place.

    `placeholders` are those ids, and `log` is sorted by user.

    The new users repeat the placeholder's id in `log.users`. They follow its original entry, which
    keeps no rows, so that looking the id up gives an empty history.
    """
    is_placeholder = is_in(log.users, placeholders)
    user = log.rows["user"]
    is_anonymous = is_placeholder[user]
    if not is_anonymous.any():
        return
    names = ", ".join(map(repr, sorted(log.users.filter(is_placeholder).to_pylist())))
    log.notes.append(
        f"{is_anonymous.sum():,} rows have a placeholder as their user ({names}), and are kept as "
        "impressions without a history; to read it as one user, set Source.crawlers = 'keep'"
    )
    entry_counts = 1 + log.count_rows("user", is_anonymous)
    log.users = log.users.take(np.repeat(np.arange(len(log.users)), entry_counts))
    log.rows["user"] = user + np.cumsum(is_anonymous, dtype="int32")
