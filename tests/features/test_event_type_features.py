"""The features that count events by type, against counts over a data frame."""

import numpy as np
import pandas as pd
import pytest

from tests.tasks.shop_logs import DAY_SECONDS, generate_shop_log, prepare_purchases
from tfreq.data.log import Split
from tfreq.features.event_types import MAX_TYPE_COUNT, find_event_slots, select_event_types
from tfreq.features.item_statistics import ItemStatistics
from tfreq.features.user_history import UserHistory
from tfreq.ranking.candidate_pipeline import CandidatePipeline
from tfreq.ranking.reranker_spec import create_spec
from tfreq.ranking.reranker_state import FeatureState
from tfreq.retrieval.brute_force import Retriever
from tfreq.tensors.constant_tables import create_constant_table
from tfreq.utils.ids import NUM_RESERVED_IDS, PADDING

EVENT_NAMES = ("view", "cart", "purchase")


def compute_log_rate(rows, all_rows, event):
    """Returns the log of the smoothed rate of `event` in `rows`, relative to `all_rows`."""
    overall_rate = ((all_rows["event"] == event).sum() + 1) / (len(all_rows) + 1)
    rate = ((rows["event"] == event).sum() + 20 * overall_rate) / (len(rows) + 20)
    return np.log(rate / overall_rate)


def compute_reference(history, counted_rows, item, category, now):
    """Returns the expected features of `item` by name. `history` has the newest event first."""
    ages = np.arange(len(history))
    is_item = (history["item"] == item).to_numpy()
    is_recent_match = (history["category"] == category).to_numpy() & (ages < 16)
    item_rows = counted_rows[counted_rows["item"] == item]
    category_rows = counted_rows[counted_rows["category"] == category]
    day_weights = 0.5 ** ((now - history["time"].to_numpy()) / DAY_SECONDS)
    features = {}
    for event in EVENT_NAMES:
        has_type = (history["event"] == event).to_numpy()
        matches = has_type & is_item
        by_pattern = {
            "user_item.{}.count.half_life_3_events": np.log1p(20 * matches @ 0.5 ** (ages / 3)),
            "user_item.{}.count.half_life_1_day": np.log1p(20 * matches @ day_weights),
            "user_item.{}.count.all_time": np.log1p(20 * matches.sum()),
            "user_item.{}.count.newest_event": has_type[is_item][:1].sum(),
            "user_category_attribute.{}.count.half_life_5_events": (has_type & is_recent_match)
            @ 0.5 ** (ages / 5),
            "user.{}.count.all_time": np.log1p(has_type.sum()),
            "user.{}.count.newest_event": float(has_type[0]),
            "item.{}.count.all_time": np.log((item_rows["event"] == event).sum() + 0.3),
            "item.{}.rate.all_time": compute_log_rate(item_rows, counted_rows, event),
            "category_attribute.{}.rate.all_time": compute_log_rate(
                category_rows, counted_rows, event
            ),
        }
        features |= {name.format(f"event={event}"): value for name, value in by_pattern.items()}
    features["item.target.rate.all_time"] = features["item.event=purchase.rate.all_time"]
    return features


def test_features_match_counts_before_the_window_and_the_request():
    log = generate_shop_log(user_count=40)
    dataset = prepare_purchases(log)
    schema = dataset.schema
    spec = create_spec(schema, event_types=select_event_types(dataset), has_targets=True)
    end_time = log["time"].median()
    computed_state = FeatureState.compute(spec, ItemStatistics(dataset, end_time))
    state = FeatureState.from_arrays(computed_state.to_arrays())
    assert state.spec == spec
    embeddings = create_constant_table(np.ones((schema.catalog.num_ranked, 2)), "float32")
    pipeline = CandidatePipeline(state, schema, Retriever.from_table(schema.catalog, embeddings))
    samples = dataset.splits[Split.TEST][np.arange(3)]
    slots = find_event_slots(schema).values()
    history = UserHistory.from_samples(dataset.events, samples, 50, feature_slots=slots)
    candidates = pipeline.run(
        np.ones((3, 2), "float32"), history, np.full(3, 10, "int32"), np.zeros((0, 2), "int32")
    )

    categories = log.groupby("item")["category"].first()
    counted_rows = log[log["time"] < end_time]
    for row, now in enumerate(history.now):
        (user,) = log["user"][log["time"] == now]
        events = log[(log["user"] == user) & (log["time"] < now)]
        events = events.sort_values("time", ascending=False)
        for index, values in zip(candidates.items[row], candidates.features[row], strict=True):
            if index == PADDING:
                continue
            item = schema.catalog.ids[int(index) - NUM_RESERVED_IDS].as_py()
            expected = compute_reference(events, counted_rows, item, categories[item], now)
            actual = dict(zip(spec.feature_names, values.numpy(), strict=True))
            assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_rare_target_is_a_type_among_many_frequent_ones():
    rng = np.random.default_rng(0)
    events = np.char.add("type", rng.integers(3 * MAX_TYPE_COUNT, size=3000).astype(str))
    log = pd.DataFrame({"user": rng.integers(50, size=3000), "item": rng.integers(30, size=3000)})
    log["time"] = 1_704_067_200 + 60 * log.index
    log["event"] = np.where(log.index % 100 == 50, "purchase", events)
    names = [event_type.name for event_type in select_event_types(prepare_purchases(log))]
    assert len(names) == MAX_TYPE_COUNT
    assert "event=purchase" in names
