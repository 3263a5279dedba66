"""A click model's predictions on held-out samples."""

import dataclasses

import numpy as np
import scipy.special

from tfreq.evaluation.results import ALL_ROWS, AnnotatedItems, Results, RowSelection
from tfreq.metrics.estimates import Estimate, estimate_auc, estimate_mean
from tfreq.metrics.scores import compute_group_aucs


@dataclasses.dataclass(frozen=True)
class ClickResults(Results):
    """One row for each impression, whether logged or sampled as a negative.

    Attributes:
        logits: `[rows]`, the model's click logits.
        labels: `[rows]`, 1 for a click and 0 otherwise.
    """

    logits: np.ndarray
    labels: np.ndarray

    def estimate_metrics(self, rows: RowSelection = ALL_ROWS) -> dict[str, Estimate]:
        """Returns the `AUC` and the `GAUC` of some scored impressions, with confidence intervals.

        `rows` selects them by a mask, indices or a slice. The result is empty if they have one
        class or a non-finite logit. It lacks the GAUC if no user has both classes.
        """
        labels = self.labels[rows]
        logits = self.logits[rows]
        if labels.min() == labels.max() or not np.isfinite(logits).all():
            return {}
        users = self.get_users(rows)
        estimates = {"AUC": estimate_auc(labels, logits, users, self.user_limit)}
        mixed_users, user_aucs, impression_counts = compute_group_aucs(labels, logits, users)
        if len(mixed_users):
            estimates["GAUC"] = estimate_mean(
                user_aucs, mixed_users, self.user_limit, weights=impression_counts
            )
        return estimates

    def select_labeled_items(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the item indices and the click flags of the impressions at indices `rows`."""
        return self.items[rows], self.labels[rows] > 0

    def describe_sample(self, sample_index: int, max_items: int) -> dict[str, AnnotatedItems]:
        """Lists one sample's impressions for the report, under `Clicked` and `Not clicked`.

        They are the first `max_items` impressions with the sample's user and history. Each entry is
        an item index and its predicted click probability as text.
        """
        samples = self.samples
        has_same_user = samples.user == samples.user[sample_index]
        has_same_history = has_same_user & (samples.end == samples.end[sample_index])
        listings: dict[str, AnnotatedItems] = {"Clicked": [], "Not clicked": []}
        for row in np.flatnonzero(has_same_history[self.sample_indices])[:max_items]:
            heading = "Clicked" if self.labels[row] else "Not clicked"
            probability = scipy.special.expit(self.logits[row])
            listings[heading].append((self.items[row], f": {probability:.0%}"))
        return listings
