"""A model's predictions on held-out samples, as rows that can be sliced."""

import abc
import dataclasses

import numpy as np

from tfreq.data.examples.samples import Dataset, Samples
from tfreq.metrics.estimates import Estimate

# Item indices, each with a suffix for its label in the report.
type AnnotatedItems = list[tuple[int, str]]
# A boolean mask, indices or a slice of the rows.
type RowSelection = np.ndarray | slice

ALL_ROWS = slice(None)


@dataclasses.dataclass(frozen=True)
class Results(abc.ABC):
    """One row for each item that the model was evaluated on.

    Attributes:
        dataset: The dataset that the samples belong to.
        samples: The held-out samples.
        sample_indices: `[rows]`, each row's index in `samples`.
        items: `[rows]`, each row's item index.
    """

    dataset: Dataset
    samples: Samples
    sample_indices: np.ndarray
    items: np.ndarray

    def get_users(self, rows: RowSelection = ALL_ROWS) -> np.ndarray:
        """Returns the user index of each scored item that `rows` selects.

        `rows` is a mask, indices or a slice of this table, which has a row for each scored item.
        """
        return self.samples.user[self.sample_indices[rows]]

    @property
    def user_limit(self) -> int:
        """The largest user index of the samples plus 1, which is the length of a per-user array."""
        return self.samples.user.max() + 1

    @abc.abstractmethod
    def estimate_metrics(self, rows: RowSelection = ALL_ROWS) -> dict[str, Estimate]:
        """Returns metrics by name, with confidence intervals, over the scored items in `rows`.

        `rows` is a mask, indices or a slice of this table. The metrics are HR@k and NDCG@k, or AUC
        and GAUC. An undefined metric is left out.
        """

    @abc.abstractmethod
    def select_labeled_items(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns item indices and a mask of the positives, to contrast them with negatives.

        Both arrays have one entry for each of `rows`, which index this table of scored items.
        """

    @abc.abstractmethod
    def describe_sample(self, sample_index: int, max_items: int) -> dict[str, AnnotatedItems]:
        """Lists the model's predictions and the ground truth of one sample, for the report.

        Each key is a column heading. Its value has at most `max_items` pairs of an item index and a
        text to print after the item, such as its rank.
        """
