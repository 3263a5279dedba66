"""The id with which pre-joined histories are padded to one length, as RecBole pads with 0."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data.readers.layouts import id_lists
from tfreq.data.readers.tables import quote_literal

COMMON_PADDING_IDS = "0", "0.0", "-1", "-1.0", "[PAD]", "[pad]", "<PAD>", "<pad>", "PAD", "pad"
# The number of rows that distinguishes padding from an item that is at one end at random.
MIN_ROW_COUNT = 20
# A padding id that is also an item is this many times more frequent at one end than elsewhere.
MIN_FREQUENCY_RATIO = 5


@dataclasses.dataclass(frozen=True)
class Padding:
    """How the pre-joined histories of a log are padded.

    Attributes:
        item_id: The id that fills the unused positions.
        is_leading: Whether it comes before the items of a history, and not after them.
    """

    item_id: str
    is_leading: bool

    def build_removal_sql(self, history: str) -> str:
        """Returns SQL that strips the run of padding ids from the padded end of a history.

        `history` is an SQL expression for item ids that are joined by `^`.
        """
        item_id = re.escape(self.item_id)
        pattern = rf"^({item_id}(\^|$))+" if self.is_leading else rf"((^|\^){item_id})+$"
        return f"regexp_replace({history}, {quote_literal(pattern)}, '')"


def detect_padding(histories: Sequence[pa.Array], targets: pa.Array) -> Padding | None:
    """Detects an id that pads the histories stored in a table's rows, as RecBole pads with 0.

    The candidates are `COMMON_PADDING_IDS` and, if the histories have a fixed length, the most
    frequent id. A common id that occurs only at one end of histories, and never as a target, is
    padding if it repeats there or is there in enough histories (`MIN_ROW_COUNT` at most). All other
    cases need a fixed length, `MIN_ROW_COUNT` distinct ids, and as many histories in which the id
    repeats at that end. A common id must then be over `MIN_FREQUENCY_RATIO` times as frequent there
    as elsewhere, and another id must occur nowhere else.

    Args:
        histories: For each file, the first values of the history column, with the separator `^`.
        targets: The items of the same rows.

    Returns:
        The id and whether it precedes the items, or None if no padding is detected.
    """
    lists_by_file = [
        id_lists.split_ids(texts.filter(pc.not_equal(texts, "")), r"\^") for texts in histories
    ]
    has_fixed_length = all(
        len(pc.unique(pc.list_value_length(file_lists))) <= 1 for file_lists in lists_by_file
    )
    lists = pa.concat_arrays(lists_by_file)
    if not len(lists):
        return None
    encoded = lists.flatten().dictionary_encode()
    codes = np.asarray(encoded.indices)
    lengths = np.asarray(pc.list_value_length(lists))
    candidate_ids = list(COMMON_PADDING_IDS)
    if has_fixed_length:
        candidate_ids.append(encoded.dictionary[np.bincount(codes).argmax()].as_py())
    for item_id in candidate_ids:
        is_match = codes == encoded.dictionary.index(item_id).as_py()
        if not is_match.any():
            continue
        target_count = pc.sum(pc.equal(targets, item_id), min_count=0).as_py()
        leading = _compute_leading_run_lengths(is_match, lengths)
        trailing = _compute_leading_run_lengths(is_match[::-1], lengths[::-1])[::-1]
        is_leading = bool(leading.sum() > trailing.sum())
        run_lengths = leading if is_leading else trailing
        # How often the id occurs as an item would: as a target, or outside of those runs.
        item_count = target_count + is_match.sum() - run_lengths.sum()
        is_common_id = item_id in COMMON_PADDING_IDS
        if is_common_id and not item_count:
            is_padding = _has_padding_runs(run_lengths, lengths, has_fixed_length)
        else:
            is_padding = bool(
                has_fixed_length
                and np.sum(run_lengths > 1) >= MIN_ROW_COUNT
                and len(encoded.dictionary) >= MIN_ROW_COUNT
                and run_lengths.sum() > MIN_FREQUENCY_RATIO * item_count
                and (is_common_id or not item_count)
            )
        if is_padding:
            return Padding(item_id, is_leading)
    return None


def _has_padding_runs(run_lengths: np.ndarray, lengths: np.ndarray, has_fixed_length: bool) -> bool:
    """Returns whether an id such as 0 is at one end of enough item histories to count as padding.

    It suffices that it occurs twice in a row at that end of one history. Otherwise, if histories
    vary in length, `MIN_ROW_COUNT` of them must consist of that id alone. If they have a fixed
    length, it must occur in `MIN_ROW_COUNT` of them, or in at least two and over 2%.

    Args:
        run_lengths: For each history, the number of consecutive copies of the id at that end.
        lengths: The length of each history.
    """
    if np.any(run_lengths > 1):
        return True
    if not has_fixed_length:
        # A single padding id stands for an empty history.
        return bool(np.sum(run_lengths == lengths) >= MIN_ROW_COUNT)
    padded_count = np.count_nonzero(run_lengths)
    is_frequent = padded_count > 1 and padded_count / len(lengths) > 0.02
    return bool(padded_count >= MIN_ROW_COUNT or is_frequent)


def _compute_leading_run_lengths(is_match: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns for each list the number of consecutive true values at its start.

    `is_match` is the concatenation of all boolean lists, and `lengths` has the length of each.
    """
    starts = np.cumsum(lengths) - lengths
    mismatch_indices = np.append(np.flatnonzero(~is_match), len(is_match))
    next_mismatch = mismatch_indices[np.searchsorted(mismatch_indices, starts)]
    return np.asarray(np.minimum(next_mismatch - starts, lengths))
