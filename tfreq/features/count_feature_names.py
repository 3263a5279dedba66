"""The names of the count feature layer's output columns, which a stored run lists.

A name is the output, `long_term` or `recent`, followed by the name of an `Aggregate`, as in
`recent.user_item.click.log_odds.half_life_15_minutes`. The aggregate's key is one of:

- `user`: all of the user's impressions.
- `user_item`, `user_FEATURE`: those with the candidate's item, or with its value of a feature.
- `item`, `FEATURE`: all users' impressions in the snapshot.
- `realtime_item`: all users' impressions of the item until the request.
"""

import itertools
from collections.abc import Sequence

from tfreq.data.examples.schema import Schema
from tfreq.features.aggregates import (
    ALL_TIME,
    IMPRESSION,
    Aggregate,
    DecayWindow,
    SlidingWindow,
    Window,
)
from tfreq.features.count_inputs import list_feature_keys
from tfreq.layers.common.count_features import HALF_LIVES_SECONDS, LAST_IMPRESSION_COUNT
from tfreq.models import ClickModel, SequenceModel
from tfreq.utils.count_windows import COUNT_WINDOWS

CLICK = "click"
# The impressions that are old enough for their outcomes to count as long-term.
EXCLUDING_RECENT = Window("excluding_recent")
USER_WINDOWS = (ALL_TIME, *(DecayWindow(seconds, "seconds") for seconds in HALF_LIVES_SECONDS))
GLOBAL_WINDOWS = tuple(SlidingWindow(seconds) for seconds in COUNT_WINDOWS.values())
# Each selects one impression: `newest_1` the newest, and `newest_2` the one before it.
LAST_IMPRESSIONS = tuple(Window(f"newest_{rank + 1}") for rank in range(LAST_IMPRESSION_COUNT))


def list_count_feature_names(model: SequenceModel, schema: Schema) -> list[str]:
    """Returns the name of each count feature that `model` reads, in column order.

    Count features are a click model's statistics of past impressions and clicks. The list is empty
    for a model without them.
    """
    if not isinstance(model, ClickModel) or not model.counters:
        return []
    keys = ["item", *(key.encoder.feature.name for key in list_feature_keys(schema))]
    return build_count_feature_names(keys, [CLICK, *schema.auxiliary_labels], model.counters.live)


def build_count_feature_names(
    keys: Sequence[str], labels: Sequence[str], use_realtime_counts: bool
) -> list[str]:
    """Returns the names of a click model's count features, in column order.

    They are statistics of past impressions and clicks. Those with the prefix `long_term.` come
    first, and then those with `recent.`. A count key is the item, or a feature by which impressions
    are grouped and counted.

    Args:
        keys: The names of the count keys, with `item` first.
        labels: The names of the labels, with the click first.
        use_realtime_counts: Whether the layer reads real-time counts.
    """
    long_term = list_long_term_aggregates(keys, labels, use_realtime_counts)
    names = [f"long_term.{aggregate.name}" for aggregate in long_term]
    names += [f"recent.{aggregate.name}" for aggregate in list_recent_aggregates(keys, labels)]
    return names


def list_long_term_aggregates(
    keys: Sequence[str], labels: Sequence[str], use_realtime_counts: bool
) -> list[Aggregate]:
    """Lists a description of each long-term impression statistic that a click model reads.

    There is one `Aggregate` for each input column. The columns are availability flags, ages,
    impression counts and label log odds, of the user's and of all users' impressions. `keys` names
    what impressions are grouped by, with `item` first, and `labels` has the click first.
    """
    user_keys = _list_user_keys(keys)
    aggregates = [
        Aggregate("user", IMPRESSION, "is_available"),
        Aggregate("snapshot", IMPRESSION, "age_seconds"),
        *(Aggregate("user", IMPRESSION, "recency", window) for window in LAST_IMPRESSIONS),
        *(Aggregate(key, IMPRESSION, "recency") for key in user_keys[1:]),
        *_list_count_aggregates(user_keys, [EXCLUDING_RECENT], labels),
        *_list_count_aggregates(user_keys, USER_WINDOWS, labels=[]),
        # The previous block has these impression counts too, and a name must be unique.
        *_list_count_aggregates(["user_item"], USER_WINDOWS, labels, count_name="repeat_count"),
        *_list_count_aggregates(keys, GLOBAL_WINDOWS, labels),
    ]
    if use_realtime_counts:
        aggregates.append(Aggregate("realtime_item", IMPRESSION, "is_available"))
        aggregates += _list_count_aggregates(["realtime_item"], GLOBAL_WINDOWS, labels[:1])
    return aggregates


def list_recent_aggregates(keys: Sequence[str], labels: Sequence[str]) -> list[Aggregate]:
    """Lists a description of each click model input that summarizes a user's recent feedback.

    There is one `Aggregate` for each input column. The columns are the user's all-time and
    time-decayed impression counts and log odds of `labels`, overall and grouped by each of `keys`,
    and then whether each of the user's last `LAST_IMPRESSION_COUNT` impressions was clicked.
    """
    return [
        *_list_count_aggregates(_list_user_keys(keys), USER_WINDOWS, labels),
        *(Aggregate("user", labels[0], "count", window) for window in LAST_IMPRESSIONS),
    ]


def _list_user_keys(keys: Sequence[str]) -> list[str]:
    """Returns `user`, then `user_KEY` for each of `keys`: the groupings of a user's impressions."""
    return ["user", *(f"user_{key}" for key in keys)]


def _list_count_aggregates(
    keys: Sequence[str], windows: Sequence[Window], labels: Sequence[str], count_name: str = "count"
) -> list[Aggregate]:
    """Lists feature descriptions: an impression count and each label's log odds, per group.

    A group is a pair from `keys` and `windows`. A key names what impressions are grouped by, and a
    window which impressions count, by their age. `count_name` is the name of the count's statistic
    in the feature name.
    """
    aggregates = []
    for key, window in itertools.product(keys, windows):
        aggregates.append(Aggregate(key, IMPRESSION, count_name, window))
        aggregates += [Aggregate(key, label, "log_odds", window) for label in labels]
    return aggregates
