"""Derives a reranker's features from a task, and checks before training that it can be fitted."""

from tfreq.data.log import Split
from tfreq.errors import TfreqError
from tfreq.features.event_types import select_event_types
from tfreq.ranking.reranker_spec import RerankerSpec, create_spec
from tfreq.ranking.reranker_state import RerankerState
from tfreq.tasks.next_item.ranking_requests import can_fit_ranker, find_split_period
from tfreq.tasks.next_item.task import NextItemTask
from tfreq.tasks.next_item.training_windows import list_windows


def check_reranker_settings(task: NextItemTask) -> None:
    """Raises `TfreqError` if no reranker can be fitted for `task`, before its network trains.

    That is so for an invalid custom class, and for a value without a reranker or that is never set.
    """
    create_reranker_spec(task)
    values = task.dataset.events.values
    if values is None:
        return
    if not task.settings.memory:
        raise TfreqError("--value needs the reranker, but NextItem.memory is False.")
    if not (values > 0).any():
        raise TfreqError("The column of --value has no positive number. Check its name.")


def check_horizon_length(task: NextItemTask) -> None:
    """Raises `TfreqError` if no split of `task` is long enough to count a horizon's targets."""
    dataset = task.dataset
    horizon_seconds = task.settings.horizon_seconds
    period = find_split_period(dataset, Split.VALID)
    if not can_fit_ranker(dataset, period, horizon_seconds) and not list_windows(
        dataset, horizon_seconds
    ):
        raise TfreqError(
            f"--value needs requests that the log follows for a whole horizon, and --horizon "
            f"{task.settings.horizon} is too long for that. Use a shorter horizon or a longer log."
        )


def create_reranker_spec(
    task: NextItemTask, previous_state: RerankerState | None = None
) -> RerankerSpec:
    """Returns the names of the features and candidate generators of a reranker for `task`.

    It imports the custom classes that the task's settings name. The event types are those of
    `previous_state`, if given, so that a new type does not discard that reranker's weights.
    """
    events = task.dataset.events
    if previous_state:
        event_types = previous_state.features.spec.event_types
    else:
        event_types = select_event_types(task.dataset)
    return create_spec(
        task.schema,
        task.settings.ranking_features,
        task.settings.candidate_generators,
        event_types=event_types,
        has_targets=events.is_target is not None,
        has_values=events.values is not None,
        has_horizon=task.settings.horizon is not None,
    )
