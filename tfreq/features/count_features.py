"""A click model's count features on one dataset: their mode, their inputs and their snapshot."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa

from tfreq.data.examples.samples import Dataset, Samples
from tfreq.data.examples.sampling import StatelessRandom
from tfreq.data.inputs import LIVE_COUNTS, InputSpec
from tfreq.errors import TfreqError
from tfreq.features.offline_count_inputs import OfflineCountInputBuilder
from tfreq.features.staleness import StalenessSampler
from tfreq.models import ClickModel
from tfreq.tensors.batch import Batch


def get_count_mode(model: ClickModel) -> str:
    """Returns which impression and click counts the click `model` reads as features.

    It is `none` without such counts, `frozen` with counts stored in the model, and `live` if the
    model also reads real-time counts from the request. These are the values of `Click.counters`.
    """
    if not model.counters:
        return "none"
    return "live" if model.counters.live else "frozen"


class CountFeatures:
    """Builds the count inputs of a dataset's batches, and the snapshot that a model stores.

    The constructor reads no rows. The counts are computed when they are first needed.

    Args:
        dataset: Count features need one with labels and times.
        requested_mode: The setting `Click.counters`: `frozen`, `live` or `none`.
        input_spec: The model's inputs. If a feature has the name of an input that count features
            need, they are disabled.

    Attributes:
        mode: `requested_mode`, or `none` if the dataset does not allow count features.
        input_builder: Builds the count inputs for evaluation.
    """

    def __init__(self, dataset: Dataset, requested_mode: str, input_spec: InputSpec) -> None:
        self._dataset = dataset
        is_live = requested_mode == "live"
        is_possible = requested_mode != "none" and dataset.impressions is not None
        self._has_name_conflict = is_possible and not input_spec.get_impression_inputs(is_live)
        self.mode = requested_mode if is_possible and not self._has_name_conflict else "none"
        self.input_builder = OfflineCountInputBuilder(
            dataset.schema, dataset.impressions, dataset.trained_rows.end_time, is_live
        )

    @property
    def is_enabled(self) -> bool:
        """Whether impression and click counts are used as model features.

        That needs settings that ask for them, and a dataset that supports them.
        """
        return self.mode != "none"

    @functools.cached_property
    def staleness_sampler(self) -> StalenessSampler:
        """The cached object that builds outdated impression and click counts for training batches.

        It reads counts from random earlier times, because the counts stored in a served model are
        outdated too. Access it only if `is_enabled` is true.
        """
        dataset = self._dataset
        assert self.is_enabled
        assert dataset.train_impression_mask is not None
        return StalenessSampler(
            self.input_builder, dataset.train_impression_mask, dataset.count_tables
        )

    def describe(self) -> list[str]:
        """Returns console notes on the impression and click count features.

        They say whether the counts are stored or real-time, and warn if the test split overlaps the
        training rows in time. If the features are off, there is a note only if a name conflict with
        a dataset feature turned them off.
        """
        if self._has_name_conflict:
            return ["Count features are off, because a feature has the name of one of their inputs"]
        if not self.is_enabled:
            return []
        lines = [f"The scores are for requests with the user's impressions, and {self.mode} counts"]
        test_start_time = self._dataset.test_start_time or np.inf
        if test_start_time <= (self._dataset.trained_rows.end_time or 0):
            lines.append("The splits overlap in time, so the frozen counts include some later rows")
        return lines

    def build_model_arguments(self, parent_model: ClickModel | None) -> dict[str, Any]:
        """Returns the click model's constructor arguments `counter_sizes` and `live`.

        They are the size of each table of impression and click counts, and whether the model reads
        real-time counts. A warm start keeps the choice of no, stored or real-time counts of
        `parent_model`, whose weights depend on it.
        """
        mode = get_count_mode(parent_model) if parent_model else self.mode
        sizes = () if mode == "none" else self._dataset.schema.count_table_sizes
        return {"counter_sizes": sizes, "live": mode == "live"}

    def add_inputs(
        self,
        inputs: Batch,
        samples: Samples,
        sample_keys: np.ndarray,
        random: StatelessRandom | None,
    ) -> None:
        """Adds the inputs of the impression and click count features as `inputs["counters"]`.

        It does nothing if those features are off. For a training batch, it also replaces random
        rare ids in `inputs` by `UNKNOWN`, in place.

        Args:
            inputs: Has the history and the candidates. Training also drops rare ids from them.
            samples: The samples of the batch.
            sample_keys: The key of each sample's random numbers.
            random: The epoch's random numbers for a training batch, and None for evaluation.
        """
        if not self.is_enabled:
            return
        if random is None:
            inputs["counters"] = self.input_builder.build_inputs(samples)
            return
        self.staleness_sampler.drop_rare_ids(inputs, sample_keys, random)
        inputs["counters"] = self.staleness_sampler.sample_inputs(samples, sample_keys, random)

    def build_realtime_request_inputs(self, samples: Samples) -> dict[str, pa.Array]:
        """Returns the real-time item counts of held-out `samples`, as `live_*` request inputs.

        Each input has one value for each sample: its item's impressions or clicks in one time
        window before it. They do not depend on `mode`, because another model may get the same
        requests. The result is empty for a dataset without impressions.
        """
        if self._dataset.impressions is None:
            return {}
        columns = self.input_builder.compute_realtime_counts(samples).reshape(len(samples), -1).T
        return {
            spec.name: pa.array(column) for spec, column in zip(LIVE_COUNTS, columns, strict=True)
        }

    def initialize_snapshot(self, model: ClickModel) -> None:
        """Stores the training rows' impression and label counts in `model`, before it trains.

        It also stores the maximum age of the outdated counts that training simulates. It does
        nothing unless both the model and the dataset support such counts as features.
        """
        if model.counters and self.is_enabled:
            model.counters.set_snapshot(
                self.staleness_sampler.tables, self.staleness_sampler.max_staleness_seconds
            )

    def get_refreshed_sizes(self, model: ClickModel) -> dict[str, Any]:
        """Returns `{"counter_sizes": sizes}`, the count table sizes that cover the current catalog.

        The tables hold the impression and click counts stored in `model`, and must grow to these
        sizes before they are recomputed. Items without an embedding also get counts, because most
        new items have none. The dict is empty for a model without such tables.
        """
        if not model.counters:
            return {}
        item_count = self._dataset.schema.catalog.size
        return {"counter_sizes": (item_count, *model.counters.sizes[1:])}

    def refresh_snapshot(self, model: ClickModel) -> None:
        """Replaces the impression and label counts stored in `model` by this dataset's, in place.

        They count the impressions that training may read. The maximum age of the counts that the
        model was trained for is kept. It does nothing for a model that stores no counts, and raises
        `TfreqError` if the dataset cannot provide them.
        """
        if not model.counters:
            return
        if not self.is_enabled:
            raise TfreqError("Count features need a log with labels and times.")
        tables = self.staleness_sampler.compute_snapshot_tables(model.counters.sizes)
        model.counters.set_snapshot(tables, model.counters.max_staleness_seconds)
