"""The other side of `benchmarks.peers`. It runs in a Python with RecTools and DeepCTR-Torch.

Its command line is the name of a function and that function's keyword arguments as JSON.
"""

import json
import logging
import sys
import time
import types
from pathlib import Path
from typing import Any

import numpy as np

WIDTH = 64
FIELD_WIDTH = 32
HEAD_UNITS = (512, 256, 128)
EARLY_STOPPING_EPOCHS = 20


def has_converged(epoch_scores: list[float]) -> bool:
    """Returns whether the last `EARLY_STOPPING_EPOCHS` epochs have not improved on the best."""
    if not epoch_scores:
        return False
    return bool(len(epoch_scores) - np.argmax(epoch_scores) > EARLY_STOPPING_EPOCHS)


def train_sasrec(sequences_path: str, dropout: float) -> list[tuple[float, float]]:
    """Trains RecTools' SASRec until it converges.

    Args:
        sequences_path: A JSON file with a list for each user: the training items, and then the
            validation item.
        dropout: The model's dropout rate.

    Returns:
        For each epoch, the seconds of all steps so far and the validation NDCG@10.
    """
    import pandas as pd
    from pytorch_lightning import Trainer, seed_everything
    from pytorch_lightning.callbacks import LambdaCallback
    from rectools.dataset import Dataset
    from rectools.models import SASRecModel

    logging.disable(logging.WARNING)
    seed_everything(0)
    sequences = json.loads(Path(sequences_path).read_text())
    rows = [
        (user, item, position)
        for user, sequence in enumerate(sequences)
        for position, item in enumerate(sequence[:-1])
    ]
    frame = pd.DataFrame(rows, columns=["user_id", "item_id", "datetime"]).assign(weight=1)
    dataset = Dataset.construct(frame.assign(datetime=pd.to_datetime(frame["datetime"], unit="s")))
    targets = pd.Series([sequence[-1] for sequence in sequences])
    start_times: list[float] = []
    end_times: list[float] = []
    timer = LambdaCallback(
        on_train_epoch_start=lambda *_: start_times.append(time.perf_counter()),
        on_train_epoch_end=lambda *_: end_times.append(time.perf_counter()),
    )
    model = SASRecModel(
        n_factors=WIDTH,
        n_heads=2,
        session_max_len=50,
        dropout_rate=dropout,
        get_trainer_func=lambda: Trainer(
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            callbacks=[timer],
        ),
    )
    scores: list[float] = []
    while not has_converged(scores):
        model.fit_partial(dataset, 1, 1)
        top_items = model.recommend(targets.index, dataset, k=10, filter_viewed=True)
        ranks = top_items["rank"][top_items["item_id"] == top_items["user_id"].map(targets)]
        scores.append(float((1 / np.log2(ranks + 1)).sum() / len(targets)))
    elapsed_seconds = np.cumsum(np.subtract(end_times, start_times)).tolist()
    return list(zip(elapsed_seconds, scores, strict=True))


def measure_click_throughput(
    model_name: str, field_sizes: list[int], lengths: list[int], max_length: int, batch_size: int
) -> float:
    """Measures the training samples a second of DeepCTR-Torch's `din` or `dien`.

    There is one sample of random ids for each of the history `lengths`.
    """
    # Its import would query PyPI for its newest version.
    version_check: Any = types.SimpleNamespace(check_version=lambda _: None)
    sys.modules["deepctr_torch.utils"] = version_check
    from deepctr_torch import models
    from deepctr_torch.inputs import SparseFeat, VarLenSparseFeat

    rng = np.random.default_rng(0)
    sample_count = len(lengths)
    inputs = {"seq_length": np.maximum(lengths, 1)}
    history_mask = np.arange(max_length) < inputs["seq_length"][:, None]
    history_prefixes = ["hist", "neg_hist"] if model_name == "dien" else ["hist"]
    fields = [f"field{index}" for index in range(len(field_sizes))]
    columns = []
    for field, size in zip(fields, field_sizes, strict=True):
        columns.append(SparseFeat(field, size, FIELD_WIDTH))
        inputs[field] = rng.integers(1, size, sample_count)
        for prefix in history_prefixes:
            key = f"{prefix}_{field}"
            feature = SparseFeat(key, size, FIELD_WIDTH, embedding_name=field)
            columns.append(VarLenSparseFeat(feature, max_length, length_name="seq_length"))
            inputs[key] = rng.integers(1, size, history_mask.shape) * history_mask
    head_settings = {"dnn_hidden_units": HEAD_UNITS, "dnn_dropout": 0.1}
    if model_name == "din":
        model = models.DIN(columns, fields, att_hidden_size=(64,), **head_settings)
    else:
        model = models.DIEN(columns, fields, "AUGRU", use_negsampling=True, **head_settings)
    model.compile("adam", "binary_crossentropy")
    labels = rng.integers(2, size=sample_count)
    for _ in range(2):  # the first pass warms up
        start_time = time.perf_counter()
        model.fit(dict(inputs), labels, batch_size=batch_size, verbose=0)
    return sample_count / (time.perf_counter() - start_time)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
