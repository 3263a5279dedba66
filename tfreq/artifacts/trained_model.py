"""A trained network, with everything else that serving and evaluation need."""

import dataclasses
from typing import Any, Self

import numpy as np

from tfreq.data.examples.item_tables import ItemAvailability
from tfreq.data.examples.schema import Schema
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.models import ClickModel, SequenceModel
from tfreq.ranking.reranker_state import RerankerState
from tfreq.tasks.task import Task


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    """A trained network, with everything else that serving and evaluation need.

    Attributes:
        task: The class of the task that the network was trained for.
        model: The network.
        schema: The item catalog and the feature vocabularies.
        exclude_seen: Whether recommendations exclude the user's history by default.
        rows: The rows that the model was trained on.
        is_labeled: Whether the training log had labels, or None if the run did not record it.
        reranker_state: The state of the reranker, if the model has one.
        query_embeddings: `[users, width]` user embeddings for tuning approximate search, if the
            catalog is large enough for an index.
        availability: The item availability from an item table. A run does not store it.
        decisions: How the training log was read, in the form of `Source.earlier_decisions`. It
            is empty if the run did not record that.
    """

    task: type[Task]
    model: SequenceModel
    schema: Schema
    exclude_seen: bool
    rows: TrainedRows = dataclasses.field(default_factory=TrainedRows)
    is_labeled: bool | None = None
    reranker_state: RerankerState | None = None
    query_embeddings: np.ndarray | None = None
    availability: ItemAvailability | None = None
    decisions: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def has_counts(self) -> bool:
        """Whether the model stores event counts from its log, which newer data can update.

        These are a reranker's item popularity and co-visitation, or a click model's impression and
        click counts and item values.
        """
        has_count_features = bool(getattr(self.model, "counters", None))
        return bool(self.reranker_state) or has_count_features or self.has_click_values

    @property
    def has_click_values(self) -> bool:
        """Whether the network is a click model that stores the value of each item."""
        return isinstance(self.model, ClickModel) and self.model.item_values is not None

    def drop_reranker(self) -> Self:
        """Returns a copy without the reranker, so that it ranks by network scores alone."""
        return dataclasses.replace(self, reranker_state=None)

    def get_inherited_task_settings(self, task: type[Task]) -> dict[str, Any]:
        """Returns the settings of `task` that a warm start from this model must keep, by key.

        An example is `Click.counters`, the mode of the impression and click count features. The
        dict is empty if `task` is not this model's task, or if the model's log had no labels or no
        timestamps, because the settings then had no effect.
        """
        if task is not self.task or self.is_labeled is False or self.rows.end_time is None:
            return {}
        return task.get_inherited_settings(self.model)
