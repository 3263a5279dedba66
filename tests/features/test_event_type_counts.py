"""An event type that is declared as a label enters all of a click model's count features."""

import numpy as np
import pandas as pd
import pytest

from tfreq import TfreqError
from tfreq.data.features import Feature
from tfreq.data.log import Split
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.features.count_feature_names import build_count_feature_names
from tfreq.layers.common.count_features import CountFeatureLayer
from tfreq.tasks.click.settings import Click
from tfreq.tasks.click.task import ClickTask


def generate_impression_log():
    """Returns 900 impressions, whose `action` is a purchase, a dislike or blank."""
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"user": rng.integers(10, size=900), "item": rng.integers(6, size=900)})
    log["time"] = 1_700_000_000 + 600 * np.arange(900)
    log["brand"] = np.where(log["item"] < 3, "a", "b")
    log["action"] = rng.choice(["purchase", "dislike", "", ""], 900)
    return log.assign(clicked=(log["action"] == "purchase") | (rng.random(900) < 0.2))


def create_task(log, *event_types):
    """Returns the click task of `log`, with an auxiliary label for each of `event_types`."""
    features = [Feature("brand", "item"), Feature("action", "event")]
    features += [Feature(name, "label", column="action", equals=name) for name in event_types]
    source = Source(features=features, row_pairs="separate")
    return ClickTask(Data().prepare_training(load_log(source, log)), Click())


def test_event_types_are_counted_per_user_item_and_attribute():
    log = generate_impression_log()
    task = create_task(log, "purchase", "dislike")
    layer = CountFeatureLayer(task.schema.count_table_sizes, num_labels=3)
    layer.set_snapshot(task.count_features.staleness_sampler.tables, 0)
    samples = task.splits[Split.TEST]
    inputs = task.build_batch(samples, np.array([0]), length=8)["inputs"]["counters"]
    names = build_count_feature_names(["item", "brand"], ["click", "purchase", "dislike"], False)
    features = dict(zip(names, np.concatenate(layer(inputs), axis=-1)[0, 0], strict=True))

    row = log[log["time"] == samples.time[0]].iloc[0]
    user_rows = log[(log["time"] < row["time"]) & (log["user"] == row["user"])]
    training_rows = log[log["time"] <= task.dataset.trained_rows.end_time]
    for prefix, rows in ("recent.user_", user_rows), ("long_term.", training_rows):
        for key in "item", "brand":
            for event_type in "purchase", "dislike":
                has_type = rows[rows[key] == row[key]]["action"] == event_type
                expected = np.log((has_type.sum() + 1.5) / ((~has_type).sum() + 1.5))
                actual = features[f"{prefix}{key}.{event_type}.log_odds.all_time"]
                assert actual == pytest.approx(expected, abs=1e-5)


def test_an_event_type_that_never_occurs_is_an_error():
    with pytest.raises(TfreqError, match="no sample has that value in the column action"):
        create_task(generate_impression_log(), "purchase", "disliked").check_learnable()


def test_only_a_label_can_select_an_event_type():
    with pytest.raises(TfreqError, match="Only a label can have 'equals'"):
        Feature("action", "event", equals="dislike")


def test_a_target_that_selects_only_clicks_is_an_error():
    source = Source(features=(), row_pairs="separate", target="action = 'purchase'")
    dataset = Data().prepare_training(load_log(source, generate_impression_log()))
    with pytest.raises(TfreqError, match="Every row that meets --target has the label 1"):
        ClickTask(dataset, Click())
