"""Precomputes the negatives and the attribute masks of training rows.

Both depend on a whole partition, and a training worker reads only some of its shards.
"""

import numpy as np

from tfreq.data.examples.datasets import compute_attribute_unavailable_mask
from tfreq.data.examples.encoded_log import EncodedLog
from tfreq.data.examples.schema import Schema
from tfreq.data.examples.splitters import SplitAssignment
from tfreq.data.examples.time_aware_negatives import ATTEMPT_COUNT, TimeAwareNegativeSampler
from tfreq.data.examples.vocabulary_statistics import VocabularyStatistics
from tfreq.data.log import Split
from tfreq.data.preprocessing.directories import PREPROCESSING_RANDOM, StageDirectory
from tfreq.data.preprocessing.requirements import PreprocessingRequirements
from tfreq.data.vocabulary import lookup_ids

# A click stores a pool of this many items for each negative that a training step needs.
POOL_SIZE_PER_NEGATIVE = 4
CHUNK_ROW_COUNT = 2**16


def find_attribute_availability_times(
    statistics: VocabularyStatistics, schema: Schema
) -> np.ndarray | None:
    """Returns, by item index, the time up to which the item's label-leaking attributes are masked.

    These are attributes that vary within an item in over 1% of the labeled training rows, or whose
    missing rate differs between clicks and non-clicks. A sample may read them only after the first
    training row that has them. The time is `-inf` for an item without such a row. The result is
    None if the schema has no such attribute. The criterion is a heuristic for label leakage.
    """
    names = [
        encoder.feature.name for encoder in schema.get_encoders("item") if not encoder.is_static
    ]
    attributes = [
        statistics.earliest_values[name] for name in names if name in statistics.earliest_values
    ]
    if not attributes:
        return None
    first_times = [
        np.where(earliest.from_vocabulary_row, earliest.time, -np.inf) for earliest in attributes
    ]
    times = np.full(schema.catalog.size, -np.inf)
    times[lookup_ids(statistics.log.items, schema.catalog.ids)] = np.max(first_times, axis=0)
    return times


def store_precomputed_columns(
    stage: StageDirectory,
    requirements: PreprocessingRequirements,
    unavailable_until: np.ndarray | None,
    partition: int,
) -> int:
    """Stores two optional per-row columns in a partition, and returns its checksum.

    `first_sight` flags the training rows whose item attributes must be masked to avoid label
    leakage. `negatives` has presampled negative items for each training row.

    Args:
        stage: The directory that holds the partition.
        requirements: Gives the number of negatives and their distribution.
        unavailable_until: For each item index, until when its label-dependent attributes are
            unavailable, or None if there are no such attributes.
        partition: The index of the partition.
    """
    encoded, assignment = stage.read_encoded_partition(partition)
    log = encoded.log
    columns = stage.read_columns(partition)
    if unavailable_until is not None:
        if "time" in log.rows:
            is_unavailable = log.rows["time"] <= unavailable_until[encoded.item_indices]
        else:
            is_unavailable = compute_attribute_unavailable_mask(
                log, encoded.schema, assignment.vocabulary_mask
            )
        columns["first_sight"] = (assignment.splits == Split.TRAIN) & is_unavailable
    if requirements.negative_count:
        columns["negatives"] = _sample_negative_pools(encoded, assignment, requirements)
    return stage.write_columns(partition, columns)


def _sample_negative_pools(
    encoded: EncodedLog, assignment: SplitAssignment, requirements: PreprocessingRequirements
) -> np.ndarray:
    """Presamples negatives from recently clicked items for each training row of a partition.

    They are drawn from this partition's training events only. Returns item indices, `[rows,
    POOL_SIZE_PER_NEGATIVE * negative_count]`. Other rows get padding (0), and so does a row before
    which fewer than two distinct items had events.
    """
    times = encoded.log.rows["time"]
    row_keys = encoded.log.rows["key"]
    is_visible = assignment.train_visible_mask & encoded.is_event
    sampler = TimeAwareNegativeSampler(
        encoded.item_indices[is_visible],
        times[is_visible],
        by_popularity=requirements.sampling == "popularity",
    )
    rows = np.flatnonzero((assignment.splits == Split.TRAIN) & sampler.can_sample(times))
    pool_size = POOL_SIZE_PER_NEGATIVE * requirements.negative_count
    pools = np.zeros((len(times), pool_size), "int32")
    for start in range(0, len(rows), CHUNK_ROW_COUNT):
        chunk = rows[start : start + CHUNK_ROW_COUNT]
        uniform_samples = PREPROCESSING_RANDOM.draw_uniform(
            "negatives", row_keys[chunk], pool_size, ATTEMPT_COUNT
        )
        pools[chunk] = sampler.sample(times[chunk], encoded.item_indices[chunk], uniform_samples)
    return pools
