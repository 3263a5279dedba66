"""Batch prediction with a next-item model: the top k items for each user."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tfreq.artifacts.trained_model import TrainedModel
from tfreq.data.examples.encoded_log import EncodedLog
from tfreq.data.examples.samples import Samples
from tfreq.serving.batch_job import ChunkedInference, EncodedPartition, PredictionOptions
from tfreq.tasks.next_item.horizon import mask_request_features
from tfreq.tasks.next_item.predictors import RetrievalPredictor
from tfreq.tasks.next_item.reranking import create_predictor
from tfreq.utils.ids import NUM_RESERVED_IDS


def predict_next_items(
    trained: TrainedModel,
    partition: EncodedPartition,
    options: PredictionOptions,
    inference: ChunkedInference,
) -> Iterator[pa.Table]:
    """Yields each user's top `options.k` items, as tables of `user`, `rank`, `item` and `score`.

    They are predicted for the end of the user's history in `partition`, with the reranker if
    `trained` has one. The network reads only the newest `max_length` events. `rank` starts at 1,
    and a user has fewer results if fewer items are eligible.
    """
    history = partition.history
    network_predictor = RetrievalPredictor(
        history,
        k=options.k,
        exclude_seen=options.task_settings.resolve_exclude_seen(trained.exclude_seen),
        use_timestamps=True,
        now=options.now,
    )
    predictor = create_predictor(network_predictor, trained.reranker_state)
    samples = _build_next_request_samples(history)
    for chunk, outputs in inference.predict_chunks(predictor, samples, rows_per_sample=options.k):
        rows, ranks = np.nonzero(outputs["items"] >= NUM_RESERVED_IDS)
        yield pa.table(
            {
                "user": history.log.users.take(chunk.user[rows]),
                "rank": ranks + 1,
                "item": history.schema.catalog.get_raw_ids(outputs["items"][rows, ranks]),
                "score": outputs["scores"][rows, ranks],
            }
        )


def _build_next_request_samples(history: EncodedLog) -> Samples:
    """Returns one sample per user, with the whole history, for predicting the next item.

    Features that describe a request, and not a user or an item, are set to missing.
    """
    return mask_request_features(history.schema, history.build_full_history_samples())
