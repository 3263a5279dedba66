"""Decides once for a whole log which rows are pairs, and which user ids are placeholders."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfreq.data.log import InteractionLog
from tfreq.data.readers.detection.type_column import EVENT_TYPE_KEY
from tfreq.data.readers.rules import click_pairs, heavy_users, id_order, typed_pairs
from tfreq.data.readers.rules.pattern_counts import PatternCounts, Verdict
from tfreq.data.readers.source import ReadingDecisions, Source
from tfreq.data.vocabulary import is_in
from tfreq.errors import TfreqError


@dataclasses.dataclass
class PatternReport:
    """The decisions that one partition receives, and the counts that it reports back.

    Attributes:
        decisions: What the partition must apply, whatever its rows show.
        counts: What its rows show. `resolve_patterns` sets them.
    """

    decisions: ReadingDecisions
    counts: PatternCounts = dataclasses.field(default_factory=PatternCounts)


def resolve_patterns(
    log: InteractionLog,
    source: Source,
    keep_all_rows: bool,
    total_row_count: int,
    report: PatternReport | None,
) -> ReadingDecisions:
    """Detects events that `log` writes as two rows, and resolves them in place.

    A click's row is merged into that of its impression. In a log without timestamps, a second row
    of another event type, such as `play` after `purchase`, is excluded from the prediction targets.
    Neither happens if the input format already marks the targets. `log` must be in file order.

    Args:
        keep_all_rows: Whether every row is to be scored, so that none is dropped or excluded.
        total_row_count: The number of rows in all partitions of the log.
        report: Set if `log` is one of several partitions. It supplies both results, as detected for
            the whole log, and receives this partition's statistics.

    Returns:
        The kind of two-row events ("clicks", "types" or "none"), and the user ids that anonymous
        users share, such as `guest`.

    Raises:
        TfreqError: If an unpartitioned log is sorted by item id, or the evidence is ambiguous.
    """
    if "use" in log.rows:  # the format itself says which rows are impressions and targets
        repeated = None
        sequence = None
    else:
        repeated = click_pairs.find_repeated_rows(log) if "label" in log.rows else None
        sequence = None if "time" in log.rows else typed_pairs.sort_rows_by_user(log)
    placeholders = report.decisions.anonymous_users if report else _find_placeholders(log, source)
    counts = PatternCounts()
    if repeated or sequence is not None:
        is_excluded = heavy_users.find_heavy_users(log, total_row_count)
        is_excluded |= is_in(log.users, placeholders)
        is_counted = ~is_excluded[log.rows["user"]]
        if repeated:
            counts += click_pairs.count_click_pairs(log, repeated, is_counted)
        if sequence is not None:
            counts += _count_untimed_patterns(log, sequence[is_counted[sequence]])
    if report:
        report.counts = counts
        decisions = report.decisions
    else:
        row_pairs = resolve_row_pairs(counts, source, "label" in log.rows, keep_all_rows)
        decisions = ReadingDecisions(row_pairs, placeholders)

    if decisions.row_pairs == "clicks" and repeated:
        click_pairs.merge_click_pairs(log, repeated, keep_all_rows)
    elif decisions.row_pairs == "types" and sequence is not None and not keep_all_rows:
        is_anonymous = is_in(log.users, placeholders)[log.rows["user"]]
        typed_pairs.exclude_second_rows(log, sequence[~is_anonymous[sequence]])
    log.rows.pop(EVENT_TYPE_KEY, None)
    return decisions


def _count_untimed_patterns(log: InteractionLog, sequence: np.ndarray) -> PatternCounts:
    """Collects the statistics of two defects of a log without timestamps, in the rows `sequence`.

    The defects are events written as two rows of different event types and, unless there is an
    `order` column, rows sorted by item id. `sequence` has row indices, in order within each user.
    """
    counts = typed_pairs.count_typed_pairs(log, sequence)
    return counts if "order" in log.rows else counts + id_order.count_ordered_steps(log, sequence)


def _find_placeholders(log: InteractionLog, source: Source) -> Sequence[str]:
    """Returns the placeholder user ids in `log`: ids such as `guest` that anonymous users share.

    They are detected heuristically from each user's row and click counts in the whole log, and
    include those that an earlier training run recorded. There are none if `log` has no click
    labels, if its input rows stored their own histories, or if `source.crawlers` is "keep".
    """
    if "label" not in log.rows or "window" in log.rows:
        return ()
    row_counts = np.bincount(log.rows["user"], minlength=len(log.users))
    click_counts = log.count_rows("user", log.rows["label"] > 0)
    user_counts = heavy_users.summarize_users(log.users, row_counts, click_counts)
    return resolve_placeholders(user_counts, source)


def resolve_placeholders(counts: heavy_users.UserCounts, source: Source) -> Sequence[str]:
    """Returns the sorted placeholder user ids: ids such as `guest` that anonymous users share.

    They are the ids that `source` records from an earlier training run, plus those detected from
    the per-user row and click `counts`. Detection is skipped when resuming a run that predates it.
    There are none if `source.crawlers` is "keep".
    """
    if source.crawlers == "keep":
        return ()
    stored = source.get_earlier_decisions()
    detected_ids = [] if stored.is_final else heavy_users.find_placeholders(counts)
    return tuple(sorted({*stored.anonymous_users, *detected_ids}))


def resolve_row_pairs(
    counts: PatternCounts, source: Source, has_labels: bool, keep_all_rows: bool
) -> str:
    """Decides whether a log writes one event as two rows, such as an impression and its click.

    The setting `source.row_pairs` has priority if it is "merge" (which gives "clicks" with
    `has_labels`, and else "types") or "separate" ("none"). Otherwise `counts`, the statistics of
    repeated (user, item) rows, decide. If they are inconclusive, the kind of pairs that an earlier
    training run found holds. A resumed run that predates this detection ignores `counts`.

    Returns:
        "clicks" if a click is a second row after its impression, "types" if an event has a second
        row of another event type, and otherwise "none".

    Raises:
        TfreqError: If the log is sorted by item id, or the evidence is ambiguous. With
            `keep_all_rows` (every row is to be scored), only ambiguous click rows raise, and only
            without an earlier run.
    """
    is_update = source.earlier_decisions is not None
    stored = source.get_earlier_decisions()
    if source.ties != "file" and not keep_all_rows and not stored.is_final:
        id_order.check_id_order(counts, is_update)
    if source.row_pairs == "separate":
        return "none"
    if source.row_pairs == "merge":
        return "clicks" if has_labels else "types"
    if stored.is_final:
        return stored.row_pairs
    patterns = {
        "clicks": (click_pairs.classify_click_pairs, click_pairs.describe_click_pairs),
        "types": (typed_pairs.classify_typed_pairs, typed_pairs.describe_typed_pairs),
    }
    if source.repeats == "first":  # no second row is left
        del patterns["types"]
    for pattern, (classify, describe) in patterns.items():
        verdict = classify(counts)
        if verdict == Verdict.PAIRED or (
            verdict != Verdict.SEPARATE and pattern == stored.row_pairs
        ):
            return pattern
        # Predictions hold out no rows, so they can follow the run where the log is unclear.
        if verdict == Verdict.UNCLEAR and not (keep_all_rows and (is_update or pattern == "types")):
            raise TfreqError(describe(counts))
    return "none"
