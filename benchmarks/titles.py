"""What item titles add on Amazon Beauty, under the protocol of `beauty.gin`.

The data directory holds `events.parquet` (user_id, item_id, timestamp), with each user's events in
their order, and `items.parquet` (item_id, title).
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.measurement import call_in_subprocess
from benchmarks.recording import Recorder, create_parser
from benchmarks.runs import add_set_option, train_or_reuse
from tfreq.utils.runtime import import_tensorflow_quietly

# The files are filtered already, and must not be filtered again once items are removed.
BASE_BINDINGS = ("Source.dataset = None", "Source.repeats = 'keep'", "Run.report = False")
TITLE_BINDING = "Source.features = [{'name': 'title', 'scope': 'item', 'kind': 'text'}]"
# These undo the paper's protocol, which embeds every item and recommends no other.
COLD_ITEM_BINDINGS = ("LeaveOneOut.all_items_known = False", "Data.recommend_new_items = True")
CUTOFF = 10
# Positions from the end of a user's events. All earlier events are training events.
TEST_POSITION = 0
VALID_POSITION = 1


def read_events(data_directory: str, shuffled: bool) -> pd.DataFrame:
    """Reads the events in time order. With `shuffled`, those of one day are in random order."""
    events = pd.read_parquet(Path(data_directory, "events.parquet"))
    if shuffled:
        events = events.sample(frac=1, random_state=0)
    return events.sort_values("timestamp", kind="stable")


def compute_reverse_positions(events: pd.DataFrame) -> pd.Series:
    """Computes each event's position from the end of its user's events."""
    return events.groupby("user_id").cumcount(ascending=False)


def drop_training_events(events: pd.DataFrame, cold_items: list[str]) -> pd.DataFrame:
    """Drops the training events of `cold_items`, and then the users with too few events."""
    is_held_out = compute_reverse_positions(events) <= VALID_POSITION
    events = events[is_held_out | ~events["item_id"].isin(cold_items)]
    # All events of a user with fewer than three would be trained on.
    return events[events.groupby("user_id")["item_id"].transform("size") >= 3]


def score_events(
    recommender: Any, events: pd.DataFrame, cold_items: list[str], reverse_position: int
) -> dict[str, float]:
    """Scores each user's event at `reverse_position`. Targets among `cold_items` count apart.

    Returns:
        `hr` and `ndcg` of the other targets. With cold items, also the `cold_hr` of the cold
        targets, their `cold_only_hr` when ranked among the cold items alone, and the fractions of
        the recommendations and of the targets that are cold.
    """
    positions = compute_reverse_positions(events)
    histories = events[positions > reverse_position].groupby("user_id")["item_id"].agg(list)
    target_events = events[positions == reverse_position].set_index("user_id")
    user_targets = target_events["item_id"][histories.index]
    is_cold = user_targets.isin(cold_items).to_numpy()
    targets = user_targets.to_numpy()[:, None]
    items, _ = recommender.recommend(histories.tolist(), CUTOFF)
    is_target = items == targets
    gains = is_target @ (1 / np.log2(2 + np.arange(CUTOFF)))
    scores = {"hr": is_target[~is_cold].any(axis=1).mean(), "ndcg": gains[~is_cold].mean()}
    if not cold_items:
        return scores
    cold_histories = histories[is_cold].tolist()
    cold_only_items, _ = recommender.recommend(
        cold_histories, CUTOFF, allow=[cold_items] * len(cold_histories)
    )
    return scores | {
        "cold_hr": is_target[is_cold].any(axis=1).mean(),
        "cold_only_hr": np.any(cold_only_items == targets[is_cold], axis=1).mean(),
        "cold_recommendation_fraction": np.isin(items.astype(str), cold_items).mean(),
        "cold_target_fraction": is_cold.mean(),
    }


def train_and_score(
    data_directory: str, run_path: str, shuffled: bool, cold_item_count: int, bindings: list[str]
) -> dict[str, float]:
    """Trains a run, and returns the scores of its network and of its reranker, if it has one."""
    import_tensorflow_quietly()
    from tfreq.serving.recommender import Recommender

    events = read_events(data_directory, shuffled)
    items = np.sort(events["item_id"].unique())
    cold_items = np.random.default_rng(0).choice(items, cold_item_count, replace=False).tolist()
    values = {}
    if cold_items:
        events = drop_training_events(events, cold_items)
        bindings = [*COLD_ITEM_BINDINGS, *bindings]
        values["chance_cold_hr"] = CUTOFF / events["item_id"].nunique()
        values["chance_cold_only_hr"] = CUTOFF / cold_item_count
    directory = train_or_reuse(events, "beauty", run_path, bindings=[*BASE_BINDINGS, *bindings])
    trained = directory.load_model()
    network = Recommender(trained.drop_reranker())
    scores_by_prefix = {
        "valid_network": score_events(network, events, cold_items, VALID_POSITION),
        "network": score_events(network, events, cold_items, TEST_POSITION),
    }
    # The reranker is fitted on the validation rows, so only the test rows can score it.
    if trained.reranker_state:
        reranker = Recommender(trained)
        scores_by_prefix["reranker"] = score_events(reranker, events, cold_items, TEST_POSITION)
    for prefix, scores in scores_by_prefix.items():
        values |= {f"{prefix}_{name}": score for name, score in scores.items()}
    return values


def main() -> None:
    """Records `titles`."""
    parser = create_parser(__doc__)
    parser.add_argument("--data", required=True, help="the directory with the two files")
    parser.add_argument("--only", choices=["ids", "titles"])
    parser.add_argument("--shuffled", action="store_true", help="shuffle each day's events")
    parser.add_argument(
        "--cold", type=int, default=0, metavar="N", help="remove N random items from training"
    )
    add_set_option(parser)
    parser.add_argument("--out", help="keep the runs in this directory, and reuse them")
    arguments = parser.parse_args()
    item_table = str(Path(arguments.data, "items.parquet"))
    bindings_by_inputs = {
        "ids": [],
        "titles": [TITLE_BINDING, f"Source.item_table = {item_table!r}"],
    }
    recorder = Recorder(arguments.save)
    with tempfile.TemporaryDirectory() as temporary_directory:
        for item_inputs in [arguments.only] if arguments.only else bindings_by_inputs:
            values = call_in_subprocess(
                train_and_score,
                data_directory=arguments.data,
                run_path=f"{arguments.out or temporary_directory}/{item_inputs}",
                shuffled=arguments.shuffled,
                cold_item_count=arguments.cold,
                bindings=[*bindings_by_inputs[item_inputs], *arguments.bindings],
            )
            case = {
                "item_inputs": item_inputs,
                "shuffled": arguments.shuffled,
                "cold_item_count": arguments.cold,
            }
            recorder.record("titles", case, values)


if __name__ == "__main__":
    main()
