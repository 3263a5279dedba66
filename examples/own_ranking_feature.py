"""A ranking feature and a candidate generator of your own: what sells at this hour of the day.

    python examples/own_ranking_feature.py runs/hourly

It trains on a generated log in which every item sells at one hour, and prints a recommendation.
"""

import sys

import numpy as np
import pandas as pd
import tensorflow as tf

import tfreq
from tfreq.features.ranking_feature import Candidates, RankingFeature
from tfreq.features.request import RankingRequest
from tfreq.features.training_events import TrainingEvents
from tfreq.retrieval.generators import CandidateGenerator

MIDNIGHT = 1_704_067_200
ITEMS_PER_HOUR = 20


def count_events_by_hour(events: TrainingEvents) -> np.ndarray:
    """Returns each item's event count for each hour of the day, `[items, 24]`."""
    counts = np.zeros((events.item_count, 24))
    np.add.at(counts, (events.items, events.times.astype(int) // 3600 % 24), 1)
    return counts


def encode_hour(request: RankingRequest) -> tf.Tensor:
    """Returns each request's hour, one-hot `[B, 24]`. A request without a time gets zeros."""
    hours = tf.cast(request.time / 3600, tf.int32) % 24
    return tf.one_hot(hours, 24) * request.timeline.has_request_time


class HourlyPopularity(RankingFeature):
    """How often the candidate has sold at the request's hour."""

    names = ("item.event.count.same_hour",)

    def compute_item_tables(self, events: TrainingEvents) -> dict[str, np.ndarray]:
        return {"log_counts": np.log1p(count_events_by_hour(events))}

    def compute(self, request: RankingRequest, candidates: Candidates) -> dict[str, tf.Tensor]:
        log_counts = self.look_up("log_counts", candidates.items)  # [B, C, 24]
        at_this_hour = tf.reduce_sum(log_counts * encode_hour(request)[:, None], axis=-1)
        return {"item.event.count.same_hour": at_this_hour}


class HourlyBestsellers(CandidateGenerator):
    """Proposes the 20 items that have sold most at the request's hour."""

    def compute_item_tables(self, events: TrainingEvents) -> dict[str, np.ndarray]:
        return {"counts": count_events_by_hour(events)}

    def generate(self, request: RankingRequest) -> tf.Tensor:
        counts = tf.matmul(encode_hour(request), self.get_table("counts"), transpose_b=True)
        top_counts, items = tf.math.top_k(counts, 20)
        return tf.where(top_counts > 0, items, 0)  # 0 is padding


def generate_log(event_count: int = 6000, user_count: int = 600) -> pd.DataFrame:
    """Returns 30 days of events, in which the item `h7-3` sells only from 7:00 to 8:00."""
    rng = np.random.default_rng(0)
    times = MIDNIGHT + np.sort(rng.integers(30 * 86_400, size=event_count))
    items = [f"h{time // 3600 % 24}-{rng.integers(ITEMS_PER_HOUR)}" for time in times]
    users = rng.integers(user_count, size=event_count)
    return pd.DataFrame({"user": users, "item": items, "time": times})


def main(run_directory: str, **options: object) -> None:
    """Trains and exports a model with both classes, and recommends for 7:30."""
    tfreq.fit(
        generate_log(),
        "next_item",
        run_directory,
        ranking_features=[HourlyPopularity],
        candidate_generators=[HourlyBestsellers],
        **options,
    )
    last_event_time = MIDNIGHT + 30 * 86_400
    items, _ = tfreq.load(run_directory).recommend(
        [["h0-1"]], k=5, times=[[last_event_time]], now=[last_event_time + 7.5 * 3600]
    )
    print("At 7:30:", *items[0])


if __name__ == "__main__":
    main(sys.argv[1])
