"""HyTiFRec as a TensorFlow Recommenders query tower, and FEDIN under its ranking task.

The data is synthetic: each user visits consecutive item ids.
"""

import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # before TensorFlow is imported

import keras
import numpy as np
import tensorflow as tf
import tensorflow_recommenders as tfrs
import tf_keras

from tfreq.models import FEDIN, HyTiFRec
from tfreq.tfrs import Tower, item_tower, query_tower

ITEM_COUNT = 40  # The ids are 1 to 40, and 0 is padding.
MAX_LENGTH = 6


class Retriever(tfrs.Model):
    """A two-tower retrieval model whose towers share one HyTiFRec."""

    def __init__(self) -> None:
        super().__init__()
        encoder = HyTiFRec(
            ITEM_COUNT + 1, width=16, max_length=MAX_LENGTH, num_blocks=1, dropout=0.1
        )
        self.queries = query_tower(encoder)
        self.items = item_tower(encoder)
        self.task = tfrs.tasks.Retrieval(remove_accidental_hits=True)

    def compute_loss(self, batch: dict[str, tf.Tensor], training: bool = False) -> tf.Tensor:
        """Computes the in-batch softmax loss of the next items."""
        queries = self.queries(batch["history"], training=training)
        return self.task(queries, self.items(batch["next"]), candidate_ids=batch["next"])


class Ranker(tfrs.Model):
    """A ranking model that scores candidates with FEDIN."""

    def __init__(self) -> None:
        super().__init__()
        self.fedin = Tower(
            FEDIN([ITEM_COUNT + 1], field_width=16, max_length=MAX_LENGTH, head_units=[32])
        )
        self.task = tfrs.tasks.Ranking(
            loss=tf_keras.losses.BinaryCrossentropy(from_logits=True),
            metrics=[tf_keras.metrics.AUC(from_logits=True, name="auc")],
        )

    def compute_loss(self, batch: dict[str, tf.Tensor], training: bool = False) -> tf.Tensor:
        """Computes the binary cross-entropy of the candidates' clicks."""
        inputs = {name: batch[name][..., None] for name in ("history", "candidates")}
        return self.task(batch["clicked"], self.fedin(inputs, training=training))


def create_dataset(count: int, seed: int) -> tf.data.Dataset:
    """Creates `count` histories, each with its next item and a random negative, in batches."""
    rng = np.random.default_rng(seed)
    sequences = (
        rng.integers(ITEM_COUNT, size=(count, 1)) + np.arange(MAX_LENGTH + 1)
    ) % ITEM_COUNT + 1
    columns = {
        "history": sequences[:, :-1],
        "next": sequences[:, -1],
        "candidates": np.stack(
            [sequences[:, -1], rng.integers(1, ITEM_COUNT + 1, size=count)], axis=1
        ),
        "clicked": np.tile([1.0, 0.0], (count, 1)),
    }
    return tf.data.Dataset.from_tensor_slices(columns).batch(64)


def main() -> None:
    """Trains both models, and prints their metrics on held-out histories."""
    keras.utils.set_random_seed(0)
    train = create_dataset(2048, seed=0)
    test = create_dataset(256, seed=1)

    retriever = Retriever()
    retriever.compile(optimizer=tf_keras.optimizers.Adam(0.01))
    retriever.fit(train, epochs=3, verbose=0)
    ids = tf.range(1, ITEM_COUNT + 1, dtype=tf.int64)
    index = tfrs.layers.factorized_top_k.BruteForce(retriever.queries, k=1)
    index.index(retriever.items(ids), ids)
    hits = [index(batch["history"])[1][:, 0] == batch["next"] for batch in test]
    print(f"retrieval HR@1 {np.mean(hits):.3f}")

    ranker = Ranker()
    ranker.compile(optimizer=tf_keras.optimizers.Adam(0.01))
    ranker.fit(train, epochs=5, verbose=0)
    print(f"ranking AUC {ranker.evaluate(test, verbose=0, return_dict=True)['auc']:.3f}")


if __name__ == "__main__":
    main()
