"""The names of the ranking features that a model reads, which `run.json` lists."""

import itertools
from collections.abc import Sequence

from tfreq.artifacts.trained_model import TrainedModel
from tfreq.errors import TfreqError
from tfreq.features.count_feature_names import list_count_feature_names
from tfreq.ranking.reranker_spec import list_proposal_features


def list_ranking_features(trained: TrainedModel) -> list[str]:
    """Returns the names of the engineered features that this tfreq version computes for `trained`.

    They are in column order: the reranker's input features for a next-item model, and the
    impression and click count features for a click model. A stored reranker feature that this
    version cannot compute is omitted. The list is empty for a model with neither a reranker nor
    count features.
    """
    if not trained.reranker_state:
        return list_count_feature_names(trained.model, trained.schema)
    spec = trained.reranker_state.features.spec
    available_names = set(list_proposal_features(spec.generator_names))
    for feature_group in spec.create_feature_groups(trained.schema).values():
        available_names.update(feature_group.list_names(trained.schema))
    return [name for name in spec.feature_names if name in available_names]


def check_ranking_features(
    trained: TrainedModel, stored_names: Sequence[str], run_path: str
) -> None:
    """Raises `TfreqError` if this tfreq version computes other features than a saved model expects.

    `stored_names` lists, in order, the reranker inputs or the impression and click count features
    that `trained` was fitted on. `run_path` is for the error message.
    """
    name_pairs = itertools.zip_longest(stored_names, list_ranking_features(trained))
    for column, (stored_name, computed_name) in enumerate(name_pairs):
        if stored_name != computed_name:
            raise TfreqError(
                f"The run in {run_path} reads the ranking feature {stored_name!r} in column "
                f"{column}, but the installed code computes {computed_name!r} there. Use the "
                "version of tfreq and of your feature classes that trained it, or train again."
            )
