"""A chain of daily warm starts, beside the first model with refreshed item statistics.

Both are scored on the rows that follow the last update. A log is a CSV file with the columns user,
item and time, in Unix seconds. Without `--data`, a log whose preferences drift is generated.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.recording import Recorder, create_parser
from benchmarks.runs import train_or_reuse
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.metrics.estimates import Estimate
from tfreq.utils.console import Console
from tfreq.workflows.evaluate import evaluate
from tfreq.workflows.finished_run import FinishedRun
from tfreq.workflows.refresh import refresh_counts

DRIFT_START_DAY = 40
SECONDS_PER_DAY = 86_400
START_TIMESTAMP = 1_704_067_200


def generate_drifting_log(
    day_count: int, drift_start_day: int, drift_per_day: float, events_per_day: int, seed: int
) -> pd.DataFrame:
    """Returns events in which each category of items is followed by one other category.

    From `drift_start_day` on, the fraction `drift_per_day` of the categories gets a new successor
    each day. A fifth of the events are random.
    """
    rng = np.random.default_rng(seed)
    user_count = 500
    category_count = 60
    items_per_category = 10
    successors = rng.permutation(category_count)
    last_categories = rng.integers(category_count, size=user_count)
    rows = []
    for day in range(day_count):
        if day >= drift_start_day:
            changed = np.flatnonzero(rng.random(category_count) < drift_per_day)
            successors[changed] = successors[np.roll(changed, 1)]
        for second in np.sort(rng.integers(SECONDS_PER_DAY, size=events_per_day)):
            user = rng.integers(user_count)
            is_random = rng.random() < 0.2
            category = (
                rng.integers(category_count) if is_random else successors[last_categories[user]]
            )
            last_categories[user] = category
            item = category * items_per_category + rng.integers(items_per_category)
            rows.append((f"u{user}", f"i{item}", START_TIMESTAMP + day * SECONDS_PER_DAY + second))
    return pd.DataFrame(rows, columns=["user", "item", "time"])


def estimate_score(directory: RunDirectory, model: TrainedModel, log: pd.DataFrame) -> Estimate:
    """Returns the decision metric of `model` on the rows of `log` that are new to it."""
    tested = evaluate(FinishedRun(directory, model, log, quiet=True))
    return tested.build_results().estimate_metrics()[tested.evaluation.decision_metric]


def measure_updates(
    log: pd.DataFrame,
    config_name: str,
    output_directory: Path,
    update_count: int,
    test_day_count: int,
    seed: int,
) -> dict[str, float]:
    """Trains the first model and its daily updates, and scores both ends of the chain."""
    days = log["time"] // SECONDS_PER_DAY
    last_day = days.max() - test_day_count
    first_day = last_day - update_count
    directories: list[RunDirectory] = []
    accepted_count = 0
    for index in range(update_count + 1):
        bindings = [f"Run.init_from = {directories[-1].path!r}"] if directories else []
        directory = train_or_reuse(
            log[days <= first_day + index],
            config_name,
            output_directory / str(index),
            seed=seed,
            bindings=bindings,
        )
        directories.append(directory)
        metrics = json.loads(Path(directory.metrics_path).read_text())
        update = metrics.get("update", {})
        accepted_count += update.get("accepted", False)
        print(
            f"Run {index}: {metrics['train_samples']:,} samples, {metrics['train_seconds']:.0f} s.",
            update.get("reason", ""),
            flush=True,
        )

    first_directory = directories[0]
    last_directory = directories[-1]
    first_run = FinishedRun(
        first_directory, first_directory.load_model(), log[days <= last_day], quiet=True
    )
    (refreshed_model,) = refresh_counts([first_run], Console(quiet=True))
    first_score = estimate_score(first_directory, refreshed_model, log)
    last_score = estimate_score(last_directory, last_directory.load_model(), log)
    gain = last_score - first_score
    update_row_count = int(days.between(first_day + 1, last_day).sum())
    return {
        "update_count": update_count,
        "test_day_count": test_day_count,
        "rows_per_day": update_row_count / update_count,
        "accepted_count": accepted_count,
        "first_score": first_score.value,
        "last_score": last_score.value,
        "gain": gain.value,
        "gain_margin": gain.margin,
    }


def main() -> None:
    """Records `daily_updates`."""
    parser = create_parser(__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--config", default="next_item")
    parser.add_argument("--updates", type=int, default=10)
    parser.add_argument("--test-days", type=int, default=28)
    parser.add_argument("--drift-per-day", type=float, default=0.05)
    parser.add_argument("--events-per-day", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keep the runs in this directory, and reuse them")
    arguments = parser.parse_args()
    if arguments.data:
        log_name = arguments.data.stem
        log = pd.read_csv(arguments.data)
    else:
        log_name = "generated"
        log = generate_drifting_log(
            day_count=DRIFT_START_DAY + arguments.updates + arguments.test_days,
            drift_start_day=DRIFT_START_DAY,
            drift_per_day=arguments.drift_per_day,
            events_per_day=arguments.events_per_day,
            seed=arguments.seed,
        )
    recorder = Recorder(arguments.save)
    with tempfile.TemporaryDirectory() as temporary_directory:
        values = measure_updates(
            log,
            config_name=arguments.config,
            output_directory=arguments.out or Path(temporary_directory),
            update_count=arguments.updates,
            test_day_count=arguments.test_days,
            seed=arguments.seed,
        )
    recorder.record("daily_updates", {"log": log_name}, values)


if __name__ == "__main__":
    main()
