"""The input spec: the name, scope, dtype and shape of everything that a model reads.

A *request* holds raw values, such as item ids as strings. The *network* reads them as integer
tensors, with the features of one group concatenated. Batches, the models' table sizes, the serving
signatures, their warm-up requests and the pipeline's examples are all derived from this module.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal, Self

from tfreq.data.features import COUNT_FEATURE_SCOPES, Feature, Scope
from tfreq.utils.count_windows import COUNT_WINDOWS


@dataclasses.dataclass(frozen=True)
class Input:
    """The specification of one request input, whose first axis has a row for each user.

    Attributes:
        name: The name of the input in a signature.
        dtype: The dtype of its tensor.
        aligned_with: The name of the item list that it is aligned with, if it has a value for each
            entry of one. That list is then its second axis.
        is_list: Whether each value is itself a list of any length, which adds a last axis.
        max_length: The maximum length of that list.
        holds_items: Whether its values are item ids.
        feature: The feature whose values it holds, if any.
        dependencies: The names of the inputs that a request must have together with this one.
    """

    name: str
    dtype: Literal["string", "float32", "float64", "int32", "bool"] = "string"
    aligned_with: str | None = None
    is_list: bool = False
    max_length: int | None = None
    holds_items: bool = False
    feature: Feature | None = None
    dependencies: tuple[str, ...] = ()

    @classmethod
    def from_feature(cls, feature: Feature, list_name: str | None, name: str | None = None) -> Self:
        """Creates the spec of the serving input that holds the values of `feature`.

        With `list_name`, such as "history", the input has one value per item of that list, and
        otherwise one per request. `name` defaults to the feature's name.
        """
        return cls(
            name=name or feature.name,
            dtype="float32" if feature.kind == "numeric" else "string",
            aligned_with=list_name,
            is_list=feature.kind == "multi",
            feature=feature,
        )

    @property
    def rank(self) -> int:
        """The number of axes of the input's tensor."""
        return 1 + (self.aligned_with is not None) + self.is_list

    @property
    def missing_value(self) -> str | float:
        """The value for missing entries and padding: "" for strings, NaN for floats, else 0."""
        if self.dtype == "string":
            return ""
        return float("nan") if self.dtype.startswith("float") else 0


HISTORY = Input("history", is_list=True, max_length=10_000, holds_items=True)
CANDIDATES = Input("candidates", is_list=True, max_length=10_000, holds_items=True)

# In Unix seconds, which float32 would round to minutes.
TIMES = Input("times", "float64", aligned_with=HISTORY.name)
NOW = Input("now", "float64")

# The items that a user was shown, oldest first, whether each was clicked, and when it was shown.
OUTCOMES = Input("outcomes", "float32", aligned_with="impressions")
IMPRESSION_TIMES = Input("impression_times", "float64", aligned_with="impressions")
IMPRESSIONS = dataclasses.replace(
    HISTORY, name="impressions", dependencies=(OUTCOMES.name, IMPRESSION_TIMES.name, NOW.name)
)
# Inside a graph, a request may have this entry, which replaces `now` for the count features. It is
# NaN where `now` was sent only for other inputs, such as `times`.
COUNT_TIME_KEY = "count time"
# All users' impressions and clicks of each candidate in each window, as a feature store has them.
LIVE_COUNTS = tuple(
    Input(f"live_{event_type}_{window}", "float32", aligned_with=CANDIDATES.name)
    for window in COUNT_WINDOWS
    for event_type in ("impressions", "clicks")
)

K = Input("k", "int32")
# The request options: what the signature `recommend` takes in addition to the model's inputs.
REQUEST_OPTIONS = (
    K,
    Input("exclude_seen", "bool"),
    Input("allow", is_list=True, max_length=100_000),
    Input("block", is_list=True, max_length=100_000),
)
# The number of items that the retriever of a funnel passes to the ranker.
NUM_CANDIDATES = Input("num_candidates", "int32")
ITEMS = Input("items", holds_items=True)
INDEX = Input("index", "int32")
EXAMPLES = Input("examples")


@dataclasses.dataclass(frozen=True)
class FeatureGroup:
    """A group of features that the network reads as one tensor.

    Attributes:
        name: The name of the tensor among the network's inputs.
        scopes: The scopes of the features in the group.
        aligned_with: The name of the item list that the tensor is aligned with, if any.
        sizes_argument: The model's constructor argument for the sizes of the features' tables.
    """

    name: str
    scopes: tuple[Scope, ...]
    aligned_with: str | None
    sizes_argument: str


CONTEXT = FeatureGroup("context", ("user", "request"), None, "context_sizes")
CANDIDATE_FEATURES = FeatureGroup(
    "candidate_features", ("candidate",), CANDIDATES.name, "candidate_sizes"
)
FEATURE_GROUPS = (
    FeatureGroup("events", ("event",), HISTORY.name, "event_sizes"),
    CONTEXT,
    CANDIDATE_FEATURES,
)
# The scopes whose values are unknown at request time. Each is stored under its scope's name.
TRAINING_ONLY_SCOPES: tuple[Scope, ...] = ("label", "position")
# All constructor arguments of a model that are derived from the data.
SIZE_ARGUMENTS = (
    "num_items",
    "attribute_sizes",
    "item_sizes",
    "timed",
    "num_labels",
    "position_sizes",
    "counter_sizes",
    "live",
    "num_crosses",
    "calibrated",
    "num_item_values",
    *(group.sizes_argument for group in FEATURE_GROUPS),
)


def get_aligned_groups(*list_names: str | None) -> list[FeatureGroup]:
    """Returns the feature groups that are aligned with (have a value per item of) a named list.

    A group is a set of features that the network reads as one tensor. In `list_names`, "history"
    selects the features of each past event, and "candidates" those of each item to score. None
    selects the user and context features, which have one value per request.
    """
    return [group for group in FEATURE_GROUPS if group.aligned_with in list_names]


@dataclasses.dataclass(frozen=True)
class InputSpec:
    """The inputs of one model.

    A feature may have the name of an optional input. The model then lacks that input's whole group.

    Attributes:
        item_lists: The lists of item ids that its task reads.
        features: The features that it was trained with.
    """

    item_lists: tuple[Input, ...]
    features: tuple[Feature, ...]

    @property
    def groups(self) -> list[FeatureGroup]:
        """The model's feature groups: sets of features that the network reads as one tensor each.

        They cover the user and request context features, and also the features of each history
        event or each candidate item if the model takes a history or candidates.
        """
        return get_aligned_groups(None, *(item_list.name for item_list in self.item_lists))

    @functools.cached_property
    def required(self) -> tuple[Input, ...]:
        """The specs of the serving inputs that every request needs: item id lists and features.

        Item attributes are not among them, because the model stores those, nor are training-only
        features (auxiliary labels and the display position).
        """
        list_name_by_scope = {
            scope: group.aligned_with for group in self.groups for scope in group.scopes
        }
        feature_inputs = [
            Input.from_feature(feature, list_name_by_scope[feature.scope])
            for feature in self.features
            if feature.scope in list_name_by_scope
        ]
        return (*self.item_lists, *feature_inputs)

    @property
    def time_inputs(self) -> tuple[Input, ...]:
        """The specs of the optional serving inputs `times` and `now`, which hold timestamps.

        `times` has the timestamp of each history event, and `now` that of the request. The result
        is empty if a required feature input has one of these names.
        """
        return self._drop_on_name_conflict([TIMES, NOW])

    def get_impression_inputs(self, live: bool) -> tuple[Input, ...]:
        """Returns the specs of the optional serving inputs that describe past impressions.

        A click model computes its impression and click count features from them. They are the items
        displayed to the user, with their labels (clicks and auxiliary labels), timestamps and
        request and candidate features, and the request's timestamp. If `live` is True, they also
        include each candidate's real-time impression and click counts over all users. The result is
        empty if one has the name of a required input.
        """
        inputs = [IMPRESSIONS, OUTCOMES, IMPRESSION_TIMES, NOW]
        inputs += [
            Input(
                get_aligned_input_name(OUTCOMES.name, feature),
                OUTCOMES.dtype,
                aligned_with=IMPRESSIONS.name,
            )
            for feature in self.features
            if feature.scope == "label"
        ]
        inputs += self._build_per_item_feature_inputs(IMPRESSIONS, COUNT_FEATURE_SCOPES[1:])
        if live:
            inputs += LIVE_COUNTS
        return self._drop_on_name_conflict(inputs)

    def get_attribute_inputs(self, inputs: Sequence[Input]) -> tuple[Input, ...]:
        """Returns the optional inputs with which a request overrides stored item attributes.

        There is one, named like `history_brand`, for each input in `inputs` that holds item ids and
        each item feature other than text and vector features.
        """
        return tuple(
            attribute_input
            for item_list in inputs
            if item_list.holds_items
            for attribute_input in self._build_per_item_feature_inputs(item_list, ["item"])
        )

    def get_filter_inputs(self, attributes: Sequence[Feature]) -> tuple[Input, ...]:
        """Returns an optional input `only_<name>` for each of the item `attributes`.

        It lists the attribute values that recommended items may have. The result is empty if one
        has the name of a required input.
        """
        return self._drop_on_name_conflict(
            [
                Input(f"only_{feature.name}", is_list=True, max_length=10_000)
                for feature in attributes
            ]
        )

    def _build_per_item_feature_inputs(
        self, item_list: Input, scopes: Sequence[Scope]
    ) -> list[Input]:
        """Returns specs of serving inputs that hold a feature value for each item of `item_list`.

        There is one, named `<list>_<feature>`, for each feature whose scope (what it describes,
        such as "item" or "request") is in `scopes`. Text and vector features are left out.
        """
        return [
            Input.from_feature(
                feature, item_list.name, get_aligned_input_name(item_list.name, feature)
            )
            for feature in self.features
            if feature.scope in scopes and not feature.is_content
        ]

    def _drop_on_name_conflict(self, inputs: Sequence[Input]) -> tuple[Input, ...]:
        """Returns the optional `inputs`, or `()` if any has the name of a required input."""
        required_names = {spec.name for spec in self.required}
        has_conflict = any(spec.name in required_names for spec in inputs)
        return () if has_conflict else tuple(inputs)


def get_aligned_input_name(item_list: str, feature: Feature) -> str:
    """Returns the name of the serving input that has `feature` for each item of `item_list`.

    The name is `<item_list>_<feature name>`, such as `history_brand`.
    """
    return f"{item_list}_{feature.name}"
