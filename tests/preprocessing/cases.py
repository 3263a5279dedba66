"""Logs and readers for the tests of prepared data."""

from tests.helpers import add_label_and_position, generate_feature_log
from tfreq.data.examples.samples import Dataset
from tfreq.data.preprocessing.manifest import TESTED
from tfreq.data.preprocessing.prepared_data import PreparedData


def generate_log_and_bindings(has_labels, has_auxiliary_labels=False):
    """Returns a shuffled log with a feature of every scope, and the bindings that declare them."""
    log, features = generate_feature_log(has_labels)
    if has_auxiliary_labels:
        log, features = add_label_and_position(log, features)
    return log.sample(frac=1, random_state=0), [f"Source.features = {features!r}"]


def load_dataset(directory, stage=TESTED) -> Dataset:
    """Loads a stage of the prepared data in `directory`, with all held-out samples."""
    return PreparedData(str(directory)).load_dataset(stage, max_eval_samples=10**6)


def read_partitions(dataset: Dataset) -> list[Dataset]:
    """Reads all shards of each training partition of `dataset`."""
    shards = range(dataset.shard_count)
    return [dataset.read_partition(index, shards) for index in range(dataset.partition_count)]
