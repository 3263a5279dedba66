"""Logs that write a click as a second row, after the unclicked row of its impression.

Read row by row, such a log leaks each click: it is the row whose item the user has just seen.
"""

import collections
import dataclasses

import numpy as np
import pyarrow.compute as pc
import scipy.special

from tfreq.data.id_normalization import is_missing
from tfreq.data.log import INPUT_TIME, IS_COPY, IS_TARGET, VALUE, Column, InteractionLog
from tfreq.data.readers.rules.ordering import compute_user_item_keys, mark_repeated_values
from tfreq.data.readers.rules.pattern_counts import PatternCounts, Verdict
from tfreq.data.times import CALENDAR_TIME_RANGE

MIN_CLICK_COUNT = 10
MAX_P_VALUE = 1e-4
DOUBLE_CLICK_SECONDS = 60
# Two clocks may stamp a click this long before its impression. That is assumed only if the click
# has no earlier impression within the typical delay.
MAX_SKEW_SECONDS = 10
TYPICAL_DELAY_SECONDS = 60
# An additional click labels an older impression if its delay is at most this times the first's.
MAX_DELAY_RATIO = 10
# A delay is short if it is 2**7 times shorter than the median gap between repeated impressions.
SHORT_DELAY_BUCKET_OFFSET = 7
MERGED_REASON = "that repeat an impression to record its click, and now label it (Source.row_pairs)"


@dataclasses.dataclass(frozen=True)
class RepeatedRows:
    """The rows whose user has their item more than once, sorted by user, item and time.

    At equal times, unclicked rows come first. All indices but `row_index` refer to these arrays.

    Attributes:
        row_index: The index of each row in the log.
        time: Seconds or, in a log without times, the row's rank among the rows of its user.
        has_times: Whether `time` is in seconds.
        is_first: Whether the row is the first of its user and item.
        last_impression: The index of the latest earlier unclicked row of the user and item, or -1.
    """

    row_index: np.ndarray
    time: np.ndarray
    has_times: bool
    is_click: np.ndarray
    is_first: np.ndarray
    last_impression: np.ndarray

    def compute_gaps(self, rows: np.ndarray, earlier_rows: np.ndarray) -> np.ndarray:
        """Returns the elementwise absolute time difference in seconds of `rows` and `earlier_rows`.

        Both index this object's arrays, which hold the log rows with a repeated (user, item) pair.
        In a log without timestamps, the gap is the number of the user's rows between the two.
        """
        gaps = np.abs(self.time[rows] - self.time[earlier_rows])
        return gaps if self.has_times else np.maximum(gaps - 1, 0)

    def find_additional_clicks(self) -> np.ndarray:
        """Returns a mask of the clicks whose previous row of the same user and item is a click too.

        Double clicks are left out: those within `DOUBLE_CLICK_SECONDS` or, in a log without
        timestamps, with no other row of the user between them.
        """
        is_additional = self.is_click & np.roll(self.is_click, 1) & ~self.is_first
        rows = np.flatnonzero(is_additional)
        max_gap = DOUBLE_CLICK_SECONDS if self.has_times else 0
        is_additional[rows] = self.compute_gaps(rows, rows - 1) > max_gap
        return is_additional

    def find_rows_before_impression(self) -> np.ndarray:
        """Returns a mask of the rows logged just before an unclicked row of their user and item.

        A click among them belongs to that later impression. The timestamps must be equal or, to
        allow for clock skew, at most `MAX_SKEW_SECONDS` apart. Skew is assumed only for calendar
        times, and if the row has no earlier impression within `TYPICAL_DELAY_SECONDS`.
        """
        next_gaps = np.diff(self.time, append=np.inf)
        delays = self.time - self.time[self.last_impression]
        may_be_skewed = (self.last_impression < 0) | (delays > TYPICAL_DELAY_SECONDS)
        may_be_skewed &= self.time > CALENDAR_TIME_RANGE[0]  # counters and ranks have no skew
        is_close = next_gaps <= np.where(may_be_skewed, MAX_SKEW_SECONDS, 0)
        return is_close & np.roll(~self.is_click & ~self.is_first, -1)


def find_repeated_rows(log: InteractionLog) -> RepeatedRows:
    """Returns the rows of a click-labeled `log` whose (user, item) pair occurs more than once.

    The result has parallel arrays, sorted by user, item and time. They hold each row's index in
    `log`, its time, whether it is a click, whether it is the first of its pair, and the position of
    the pair's latest earlier unclicked row (or -1). `log` must be in file order.
    """
    keys = compute_user_item_keys(log)
    row_index = np.argsort(keys)
    keys = keys[row_index]
    equals_previous = mark_repeated_values(keys)
    is_repeated = equals_previous | np.roll(equals_previous, -1)
    row_index = row_index[is_repeated]
    keys = keys[is_repeated]

    time = _get_row_times(log)[row_index]
    is_click = log.rows["label"][row_index] > 0
    order = np.lexsort((row_index, is_click, time, keys))
    is_click = is_click[order]
    is_first = np.diff(keys, prepend=-1) != 0
    index = np.arange(len(keys))
    last_impression = np.roll(np.maximum.accumulate(np.where(is_click, -1, index)), 1)
    group_start = np.maximum.accumulate(np.where(is_first, index, 0))
    last_impression[is_first | (last_impression < group_start)] = -1
    return RepeatedRows(
        row_index=row_index[order],
        time=time[order],
        has_times="time" in log.rows,
        is_click=is_click,
        is_first=is_first,
        last_impression=last_impression,
    )


def _get_row_times(log: InteractionLog) -> np.ndarray:
    """Returns each log row's timestamp or, without timestamps, a rank that ascends per user.

    The rank follows the `order` column if there is one, and otherwise the file order.
    """
    if "time" in log.rows:
        return log.rows["time"]
    user = log.rows["user"]
    if "order" in log.rows:
        return np.unique(user.astype("int64") << 32 | log.rows["order"], return_inverse=True)[1]
    ranks = np.empty(len(log), dtype="int64")
    ranks[np.argsort(user, kind="stable")] = np.arange(len(log))
    return ranks


def count_click_pairs(
    log: InteractionLog, repeated: RepeatedRows, is_counted: np.ndarray
) -> PatternCounts:
    """Collects the statistics that show whether `log` writes a click as a row after its impression.

    For clicked and for unclicked rows, it counts all rows, and builds a log2 histogram of the gaps
    to the preceding (or nearly simultaneous) unclicked row of the same user and item. The unclicked
    rows are the null hypothesis. Clicks that have such a row and follow another click are counted
    too, except double clicks.

    Args:
        repeated: The rows whose (user, item) pair occurs more than once.
        is_counted: A mask of the rows of `log` to include.
    """
    click_count = int(np.count_nonzero(log.rows["label"][is_counted]))
    counts = PatternCounts(click_count=click_count)
    counts.non_click_count = int(is_counted.sum()) - click_count

    is_early = repeated.find_rows_before_impression()
    paired_rows = np.where(is_early, np.arange(len(is_early)) + 1, repeated.last_impression)
    is_paired = (paired_rows >= 0) & is_counted[repeated.row_index]
    rows = np.flatnonzero(is_paired)
    # Bucket 0 holds gaps of 0, and each later bucket holds gaps twice as long as the last.
    buckets = np.frexp(np.ceil(repeated.compute_gaps(rows, paired_rows[rows])))[1]
    counts.click_gaps = _count_buckets(buckets[repeated.is_click[rows]])
    counts.non_click_gaps = _count_buckets(buckets[~repeated.is_click[rows]])
    is_additional = is_paired & ~is_early & repeated.find_additional_clicks()
    counts.additional_click_count = int(is_additional.sum())
    return counts


def _count_buckets(buckets: np.ndarray) -> collections.Counter[int]:
    """Returns how often each index from 0 to the largest occurs in `buckets`."""
    return collections.Counter(dict(enumerate(np.bincount(buckets).tolist())))


def classify_click_pairs(counts: PatternCounts) -> Verdict:
    """Decides from `counts` whether a log writes each click as a second row after its impression.

    The heuristic compares how often, and how soon, clicked and unclicked rows follow an unclicked
    row of the same user and item, with fixed thresholds and a binomial test at `MAX_P_VALUE`.

    Returns:
        `PAIRED` if it does, `SEPARATE` if each row is an impression, `UNCLEAR` if the evidence is
        partial, and `TOO_FEW_ROWS` if the log is too short to tell.
    """
    click_count = counts.click_count
    if min(click_count, counts.non_click_count) < MIN_CLICK_COUNT:
        return Verdict.TOO_FEW_ROWS
    unpaired_count = click_count - counts.click_gaps.total()
    unpaired_fraction = unpaired_count / click_count
    expected_fraction = 1 - (counts.non_click_gaps.total() + 1) / (counts.non_click_count + 2)
    # About 1 if each row is an impression, and 0 if each click has an impression row.
    unpaired_ratio = unpaired_fraction / expected_fraction
    # An additional click suggests that clicked rows are impressions themselves.
    paired_fraction = 1 - unpaired_fraction - counts.additional_click_count / click_count
    short_excess, max_excess = _compute_delay_excesses(counts)
    p_value = scipy.special.bdtr(unpaired_count, click_count, expected_fraction)
    is_significant = p_value < MAX_P_VALUE

    # Any of four signs suffices: delays far shorter than those of repeated impressions; shorter
    # delays and no unpaired click; almost no unpaired click where many are expected; or few
    # unpaired clicks where repeats are uncommon.
    if unpaired_fraction <= 0.1 and short_excess >= 0.7:
        return Verdict.PAIRED
    if not unpaired_count and max_excess >= 0.7 and paired_fraction >= 0.9:
        return Verdict.PAIRED
    if is_significant and unpaired_ratio <= 0.02 and paired_fraction >= 0.5:
        return Verdict.PAIRED
    if is_significant and expected_fraction >= 0.5 and paired_fraction >= 0.9:
        return Verdict.PAIRED
    if short_excess >= 0.15 and short_excess * click_count >= MIN_CLICK_COUNT:
        return Verdict.UNCLEAR
    # The odds that a click has an impression row, relative to those of a non-click.
    odds_ratio = (1 - unpaired_fraction) / max(unpaired_ratio * (1 - expected_fraction), 1e-12)
    if is_significant and (unpaired_ratio <= 0.1 or (unpaired_ratio <= 0.85 and odds_ratio >= 15)):
        return Verdict.UNCLEAR
    # In a short log, many clicks belong to impressions from before its start.
    if unpaired_ratio < 0.9 or unpaired_count < 100:
        return Verdict.TOO_FEW_ROWS
    return Verdict.SEPARATE


def _compute_delay_excesses(counts: PatternCounts) -> tuple[float, float]:
    """Measures the evidence that a log writes each click as a second row soon after an impression.

    A row's delay is the time since the previous unclicked row of its user and item, and `counts`
    has log2 histograms of it. The excess at a threshold is the fraction of clicked rows with a
    delay up to that threshold, minus the same fraction of unclicked rows.

    Returns:
        The excess at 1/128 of the unclicked rows' median delay, and the maximum excess over the
        thresholds up to a quarter of that median. Thresholds are powers of 2.
    """
    buckets = range(max(counts.non_click_gaps, default=0) + 1)
    click_counts = np.cumsum([counts.click_gaps[bucket] for bucket in buckets])
    non_click_counts = np.cumsum([counts.non_click_gaps[bucket] for bucket in buckets])
    excesses = click_counts / counts.click_count - non_click_counts / counts.non_click_count
    median_bucket = int(np.searchsorted(non_click_counts, non_click_counts[-1] / 2))
    short_bucket = max(median_bucket - SHORT_DELAY_BUCKET_OFFSET, 0)
    return excesses[short_bucket], excesses[: max(median_bucket - 1, 1)].max()


def describe_click_pairs(counts: PatternCounts) -> str:
    """Returns the error message for a log that may write each click as a row after its impression.

    It gives the evidence in `counts`, and the values of `Source.row_pairs` that resolve the
    ambiguity.
    """
    click_fraction = counts.click_gaps.total() / counts.click_count
    non_click_fraction = counts.non_click_gaps.total() / counts.non_click_count
    return (
        "The log may write a click as a second row after its impression, which would leak the "
        f"label: {click_fraction:.0%} of the clicked rows follow an unclicked row of the same user "
        f"and item, against {non_click_fraction:.0%} of the unclicked rows. If a click repeats its "
        "impression, set Source.row_pairs = 'merge', and it labels that impression. If each row is "
        "a separate impression, set Source.row_pairs = 'separate'."
    )


def merge_click_pairs(log: InteractionLog, repeated: RepeatedRows, keep_all_rows: bool) -> None:
    """Merges each click row of `log` into the row of its impression, in place.

    The impression gets the label 1 and the click's post-click values, such as a conversion label,
    and the click's row is dropped. `repeated` has the rows whose (user, item) pair occurs more than
    once. A click without a matching impression stays as a clicked impression. With `keep_all_rows`,
    the click's row becomes a copy of its impression, so that a prediction gives both the same
    score.
    """
    clicks, impressions = _match_clicks(repeated)
    log.rows["label"][impressions] = 1
    _merge_features(log, clicks, impressions)
    _merge_targets(log, clicks, impressions)
    if (weight := log.rows.get("weight")) is not None:
        _merge_weights(log, weight, clicks, impressions)
    is_merged = np.zeros(len(log), dtype=bool)
    is_merged[clicks] = True
    if not keep_all_rows:
        log.drop_rows(is_merged, MERGED_REASON)
        return
    source_rows = np.arange(len(log))
    source_rows[clicks] = impressions
    # A copy precedes its impression, so that both have one history in a log without times too.
    order = np.lexsort((~is_merged, source_rows))
    output_columns = {IS_COPY: is_merged[order], "row": log.rows["row"][order]}
    if "time" in log.rows:
        output_columns[INPUT_TIME] = log.rows["time"][order]
    log.select_rows(source_rows[order])
    log.rows |= output_columns
    log.notes.append("A row that records a click gets the score of its impression")


def _match_clicks(repeated: RepeatedRows) -> tuple[np.ndarray, np.ndarray]:
    """Finds the impression row that each click row belongs to, in a log that has a row for both.

    `repeated` has the log rows whose (user, item) pair occurs more than once. Apart from clock
    skew, a click belongs to the pair's latest earlier impression. If that one is already clicked,
    and this is no double click, an older unclicked impression is chosen, provided that the delay
    from it is at most `MAX_DELAY_RATIO` times the first click's delay.

    Returns:
        Two aligned arrays of row indices of the log: the matched clicks, and their impressions.
    """
    is_early = repeated.is_click & repeated.find_rows_before_impression()
    clicks = np.flatnonzero(repeated.is_click & ~is_early & (repeated.last_impression >= 0))
    latest = repeated.last_impression[clicks]
    additional_counts = np.cumsum(repeated.find_additional_clicks())
    older = latest - (additional_counts[clicks] - additional_counts[latest])
    starts_run = repeated.is_first | np.roll(repeated.is_click, 1)
    run_start = np.maximum.accumulate(np.where(starts_run, np.arange(len(starts_run)), 0))
    older = np.where(older >= run_start[latest], older, latest)
    max_delay = MAX_DELAY_RATIO * repeated.compute_gaps(latest + 1, latest)
    impressions = np.where(repeated.compute_gaps(clicks, older) <= max_delay, older, latest)
    early_clicks = np.flatnonzero(is_early)
    clicks = np.append(clicks, early_clicks)
    impressions = np.append(impressions, early_clicks + 1)
    return repeated.row_index[clicks], repeated.row_index[impressions]


def _merge_features(log: InteractionLog, clicks: np.ndarray, impressions: np.ndarray) -> None:
    """Copies feature values from click rows of `log` to their impression rows, in place.

    `clicks` and `impressions` are aligned row indices. It copies auxiliary labels (such as a
    conversion) that are 1, per-event features (such as a rating) that are not empty, and user and
    item attributes that the impression lacks. Features of the display context, such as device,
    displayed price and position, are never copied: a value that only clicked rows have would leak
    the label. For attributes, a separate check that they are static detects that.
    """
    for feature, column in log.features.items():
        codes = column.codes
        if feature.scope == "label":
            is_one = pc.equal(column.values, "1").to_numpy(zero_copy_only=False)
            is_copied = np.append(is_one, False)[codes[clicks]]
        elif feature.scope == "event":
            is_copied = ~_find_blanks(column, clicks)
        elif feature.scope in ("user", "item"):
            is_copied = _find_blanks(column, impressions) & ~_find_blanks(column, clicks)
        else:
            continue
        codes[impressions[is_copied]] = codes[clicks[is_copied]]


def _merge_targets(log: InteractionLog, clicks: np.ndarray, impressions: np.ndarray) -> None:
    """Copies the target flags and values of the rows `clicks` to their `impressions`, in place.

    An impression is a target if either row is. A click's value replaces that of its impression
    unless it is blank, because both rows describe one event.
    """
    if (is_target := log.rows.get(IS_TARGET)) is not None:
        is_target[impressions[is_target[clicks]]] = True
    if (values := log.rows.get(VALUE)) is not None:
        has_value = ~np.isnan(values[clicks])
        values[impressions[has_value]] = values[clicks[has_value]]


def _find_blanks(column: Column, rows: np.ndarray) -> np.ndarray:
    """Returns for each log row index in `rows` whether the feature `column` is empty there."""
    is_blank = is_missing(column.values).to_numpy(zero_copy_only=False)
    return np.append(is_blank, True)[column.codes[rows]]


def _merge_weights(
    log: InteractionLog, weight: np.ndarray, clicks: np.ndarray, impressions: np.ndarray
) -> None:
    """Copies the sample weights of the rows `clicks` to their rows `impressions`, in place.

    This happens only if every impression row has the weight 1 or NaN, so that only clicks are
    weighted. Each NaN in `weight` then becomes 1.
    """
    is_impression = log.rows["label"] == 0
    is_impression[impressions] = True
    if np.any(np.nan_to_num(weight[is_impression], nan=1) != 1):
        return
    weight[np.isnan(weight)] = 1
    weight[impressions] = weight[clicks]
