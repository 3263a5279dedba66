"""Decides how a candidate starts and is split, so that no compared model has seen a test row."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tfreq.artifacts.run_directory import RunDirectory
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.config import Config, parse_config
from tfreq.config.objective import describe_objective_change
from tfreq.data.examples.splitters import DateCut, TimeSplit, choose_default_splitter
from tfreq.data.log import InteractionLog
from tfreq.data.times import format_time
from tfreq.errors import TfreqError
from tfreq.utils.console import Console
from tfx_pipeline.log_snapshot import LogSnapshot
from tfx_pipeline.model_registry import find_refit, get_run_directory, read_origin

# A value of `Data.replay` with which all rows before the split are trained on.
REPLAY_ALL = 1e12


@dataclasses.dataclass(frozen=True)
class TrainingPlan:
    """How a candidate is trained.

    Attributes:
        settings: Changes to the pipeline's config, by `Name.setting`.
        split_after: Only the rows after this time are split into training, validation and test.
    """

    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    split_after: float | None = None

    @property
    def is_warm_start(self) -> bool:
        """Whether the new model starts from the weights of an earlier run, `Run.init_from`."""
        return bool(self.settings.get("Run.init_from"))


def plan_from_scratch(split_after: float | None) -> TrainingPlan:
    """Returns the plan to train a model from random weights, and not as a warm start.

    All log rows up to the time `split_after` are training rows, and the later ones are split into
    training, validation and test. With None, the whole log is split.
    """
    return TrainingPlan({"Run.init_from": "", "Data.replay": REPLAY_ALL}, split_after)


def plan_training(
    root: str, blessed_uri: str, config: Config, snapshot: LogSnapshot
) -> TrainingPlan:
    """Decides whether a new model is a warm start, and after which time the log is split.

    The aim is that neither it nor the last blessed model, at `blessed_uri`, has trained on a test
    row. It is a warm start if the split is a `TimeSplit`, the log in `snapshot` has new rows, the
    network, its features and the split are unchanged, and the directory `root` records the blessed
    model's refit (that model, trained further on its held-out rows), which it then starts from.
    Without a split by time, it plans training from scratch on the whole log, and does not check the
    test rows.

    Raises:
        TfreqError: If the two models cannot be compared on log rows that neither has trained on.
    """
    console = Console()
    blessed_run = get_run_directory(blessed_uri)
    blessed = blessed_run.load_model()
    log = snapshot.read_log()
    _check_comparable(blessed_run, blessed, config, log)
    splitter = config.data.split or choose_default_splitter(log)
    trained_until = blessed.rows.end_time
    is_split_by_time = "time" in log.rows and isinstance(splitter, TimeSplit | DateCut)
    if trained_until is None or not is_split_by_time:
        console.log_info(
            "Training from scratch, because only a split by time shows which rows the blessed "
            "model saw"
        )
        return plan_from_scratch(None)
    later_row_count = snapshot.count_rows_after(trained_until)
    has_new_rows = (
        later_row_count > read_origin(blessed_uri)["later_rows"]
        or snapshot.count_rows_after(blessed.rows.log_end_time) > 0
    )
    if isinstance(splitter, TimeSplit) and has_new_rows:
        # A warm start continues the refit of the blessed model, because that is the served model.
        refit_run = find_refit(root, blessed_uri)
        if not _has_same_architecture(blessed_run, blessed, config, log):
            console.log_info("Training from scratch, because the network or its features changed")
        elif not refit_run:
            console.log_info(
                "Training from scratch, because the blessed model's refit is not on record"
            )
        else:
            console.log_info("Warm start from the blessed model")
            return TrainingPlan({"Run.init_from": refit_run.path})
        return plan_from_scratch(trained_until)
    console.log_info("Training from scratch, on the earlier split")
    split_times: list[float | None] = [None]
    if isinstance(splitter, TimeSplit):
        split_times = [blessed.rows.split_after, trained_until]
    for split_after in split_times if later_row_count else ():
        dataset = config.data.prepare_training(
            log, config.task.clicks_only, split_after=split_after
        )
        if dataset.test_start_time and dataset.test_start_time > trained_until:
            return plan_from_scratch(split_after)
    raise TfreqError(
        "The blessed model has trained on this log's test period, until "
        f"{format_time(trained_until)}, so the two cannot be compared. Add newer data, or choose "
        "another --root."
    )


def _check_comparable(
    blessed_run: RunDirectory, blessed: TrainedModel, config: Config, log: InteractionLog
) -> None:
    """Raises `TfreqError` if the last `blessed` model cannot be tested beside a new one on `log`.

    That is so if `config` has another task (next-item or click), target, value or horizon than
    `blessed_run`, or if a feature other than an item attribute or the display position has changed
    its kind, such as numeric, or its scope, such as user. A feature that `log` lacks only causes a
    message.
    """
    if blessed.task is not config.task:
        raise TfreqError(f"This root holds a {blessed.task.name} model. Choose another --root.")
    if change := describe_objective_change(parse_config(blessed_run.read_config()), config):
        raise TfreqError(f"This root holds a model with {change}. Choose another --root.")
    log_features = {feature.name: feature for feature in log.features}
    for feature in blessed.schema.features:
        if feature.scope in ("item", "position"):
            continue
        log_feature = log_features.get(feature.name)
        if not log_feature:
            Console().log_info(f"The blessed model is scored without its feature {feature.name}")
        elif (log_feature.kind, log_feature.scope) != (feature.kind, feature.scope):
            raise TfreqError(
                f"The blessed model has {feature.name} as a {feature.kind} {feature.scope} "
                "feature. Give the changed feature a new name, or choose another --root."
            )


def _has_same_architecture(
    blessed_run: RunDirectory, blessed: TrainedModel, config: Config, log: InteractionLog
) -> bool:
    """Returns whether a model with `config` on `log` can be warm-started from the model `blessed`.

    The features, the model class and its settings, the split, and the task settings that a warm
    start inherits must be the same.
    """
    blessed_config = parse_config(blessed_run.read_config())
    return (
        set(log.features) == set(blessed.schema.features)
        and blessed_config.model == config.model
        and blessed_config.model_settings == config.model_settings
        and blessed_config.data.split == config.data.split
        and blessed.get_inherited_task_settings(config.task).items() <= config.get_values().items()
    )
