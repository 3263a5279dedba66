"""The rule that builds the count feature layer's inputs, for a log and for a request alike.

Training and evaluation read NumPy arrays of a log, and an export reads the tensors of a request.
Each implements `CountInputReader`, and `assemble_count_inputs` decides everything else.
"""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import NamedTuple

from tfreq.data.examples.feature_encoders import FeatureEncoder
from tfreq.data.examples.schema import Schema
from tfreq.data.inputs import CANDIDATE_FEATURES, CANDIDATES, CONTEXT
from tfreq.layers.common.count_features import CountInputs
from tfreq.layers.ops.masking import Tensor
from tfreq.utils.count_windows import MAX_IMPRESSION_COUNT


@dataclasses.dataclass(frozen=True)
class FeatureKey:
    """A feature by which impressions are counted. A multi-valued one counts its first value.

    Attributes:
        encoder: The feature's vocabulary.
        input_name: The network input that holds the feature's ids.
        column: The index of the feature on the last axis of that input.
    """

    encoder: FeatureEncoder
    input_name: str
    column: int


def list_feature_keys(schema: Schema) -> list[FeatureKey]:
    """Lists the features, other than the item itself, by which impressions are counted.

    Each entry has the feature's encoder, and the network input and column that hold its ids. Item
    attributes come first, then context and candidate features, as in `Schema.count_table_sizes`.
    """
    # Column 0 of an item's fields is its embedding row.
    keys = [
        FeatureKey(encoder, CANDIDATES.name, 1 + slot)
        for encoder, slot in schema.list_count_key_features("item")
    ]
    for group in (CONTEXT, CANDIDATE_FEATURES):
        for encoder, slot in schema.list_count_key_features(*group.scopes):
            keys.append(FeatureKey(encoder, group.name, slot))
    return keys


class UserImpressions(NamedTuple):
    """Each user's impressions, oldest first, with item index 0 as padding.

    Attributes:
        keys: `[B, H, K]`, the count keys.
        outcomes: `[B, H, labels]`, 0 or 1, in float32.
        times: `[B, H]`, in whole seconds.
    """

    keys: Tensor
    outcomes: Tensor
    times: Tensor


class CountInputReader(abc.ABC):
    """Array access to a batch of requests.

    Attributes:
        array_module: `numpy` or `tensorflow`, for the functions that both of them have.
    """

    array_module: ModuleType

    @abc.abstractmethod
    def read_candidates(self) -> tuple[Tensor, Mapping[str, Tensor]]:
        """Returns the candidates' item indices `[B, C]`, and the network's id inputs by name."""

    @abc.abstractmethod
    def read_request_times(self) -> Tensor | None:
        """Returns each request's time `[B]` in seconds, or None if the batch has no impressions.

        NaN marks a request whose impressions are not available.
        """

    @abc.abstractmethod
    def read_impressions(self, now: Tensor, max_count: int) -> UserImpressions:
        """Returns each user's newest `max_count` impressions until the second `now` `[B, 1]`."""

    @abc.abstractmethod
    def read_realtime_counts(self) -> Tensor | None:
        """Returns each candidate's real-time impressions and clicks, `[B, C, time windows, 2]`.

        The result is None if the batch has no such counts.
        """

    @abc.abstractmethod
    def cast_to_float32(self, values: Tensor) -> Tensor:
        """Returns `values` in float32."""

    @abc.abstractmethod
    def subtract_times(self, now: Tensor, times: Tensor | float) -> tuple[Tensor, Tensor]:
        """Returns `now - times` in float32 with 0 for NaN, and a mask that is False for NaN.

        `now` is `[B, 1]`, and `times` is a scalar or `[B, n]`. The subtraction is in float64.
        """


def assemble_count_inputs(
    reader: CountInputReader,
    feature_keys: Sequence[FeatureKey],
    snapshot_time: float | None,
    use_realtime_counts: bool,
) -> CountInputs:
    """Returns the inputs, by name, of the layer that computes impression and click counts.

    They are for the batch that `reader` reads, and have the ids by which each candidate is counted.
    If the batch has request times, they also have the user's newest `MAX_IMPRESSION_COUNT`
    impressions with labels and ages, and the age of the counts stored in the model (its snapshot).
    Timestamps are in whole seconds, because a `tf.Example` can hold no finer ones.

    Args:
        reader: Reads the batch.
        feature_keys: The features, other than the item, by which impressions are counted.
        snapshot_time: The time of the newest log row in the model's snapshot.
        use_realtime_counts: Whether to include the candidates' real-time counts.
    """
    arrays = reader.array_module
    inputs: CountInputs = {"keys": _stack_candidate_keys(reader, feature_keys)}
    request_times = reader.read_request_times()
    if request_times is not None:
        now = arrays.floor(request_times)[:, None]
        impressions = reader.read_impressions(now, max_count=MAX_IMPRESSION_COUNT)
        ages, _ = reader.subtract_times(now, impressions.times)
        staleness, has_time = reader.subtract_times(now, snapshot_time or 0.0)
        inputs["impressions"] = impressions.keys
        inputs["outcomes"] = impressions.outcomes
        inputs["ages"] = arrays.maximum(ages, 0.0)
        inputs["has_impressions"] = reader.cast_to_float32(has_time[:, 0])
        inputs["staleness"] = staleness[:, 0]
    if use_realtime_counts and (realtime_counts := reader.read_realtime_counts()) is not None:
        inputs["live"] = realtime_counts
    return inputs


def _stack_candidate_keys(reader: CountInputReader, feature_keys: Sequence[FeatureKey]) -> Tensor:
    """Returns the ids `[B, C, K]` by which each candidate's impressions are counted.

    They are its item index, and then its id for each feature in `feature_keys`.
    """
    item_indices, network_inputs = reader.read_candidates()
    keys = [item_indices]
    for key in feature_keys:
        ids = network_inputs[key.input_name]
        if key.input_name == CONTEXT.name:
            # A request has one value, which the sum broadcasts to its candidates.
            keys.append(ids[:, key.column, None] + item_indices * 0)
        else:
            keys.append(ids[:, :, key.column])
    return reader.array_module.stack(keys, axis=-1)
