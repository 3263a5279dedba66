"""TensorFlow Datasets as a source of events, and TFDS builders for the papers' datasets.

Importing this module registers `tfreq_taobao`, `tfreq_beauty` and the others.
"""

import tempfile
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import tensorflow as tf

from tfreq.data import attributes
from tfreq.data.features import Feature
from tfreq.data.log import InteractionLog
from tfreq.data.readers import public_datasets, reading
from tfreq.data.readers.formats import files
from tfreq.data.readers.source import Source
from tfreq.errors import TfreqError

try:
    import tensorflow_datasets as tfds
except ImportError:
    raise TfreqError(
        "TensorFlow Datasets needs the tfds extra. Run pip install '.[tfds]' in tfreq's directory."
    ) from None

_LOAD_ERRORS = (
    *(ValueError, AssertionError, OSError, NotImplementedError, tfds.download.DownloadError),
    tfds.download.extractor.ExtractError,
    tfds.download.download_manager.NonMatchingChecksumError,
)


def load_table(name: str) -> pa.Table:
    """Loads the TFDS dataset `NAME` or `NAME@SPLIT` as an Arrow table with one row per example.

    It downloads and prepares the dataset if needed. An example is one event, or one user with a
    list in each column. Features of rank 2 or more, and nested features, are left out.
    """
    name, _, split = name.partition("@")
    ordered_read = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    try:
        builder = tfds.builder(name)
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
        dataset = builder.as_dataset(split=split or "all", read_config=ordered_read)
    except _LOAD_ERRORS as error:
        raise TfreqError(
            f"Cannot load the TFDS dataset {name}: {str(error).strip()[:500]}"
        ) from None
    keys = [
        key
        for key, spec in dataset.element_spec.items()
        if isinstance(spec, tf.TensorSpec) and spec.shape.rank < 2
    ]
    batches = dataset.map(lambda example: {key: example[key] for key in keys}).ragged_batch(4096)
    return pa.concat_tables(
        pa.table({key: _convert_to_arrow(values) for key, values in batch.items()})
        for batch in batches
    )


def _convert_to_arrow(values: tf.Tensor | tf.RaggedTensor) -> pa.Array:
    """Converts a batch of scalars `[B]` or of lists `[B, None]` to an Arrow array."""
    if values.shape.rank == 2:
        if not isinstance(values, tf.RaggedTensor):
            values = tf.RaggedTensor.from_tensor(values)
        offsets = values.row_splits.numpy().astype("int32")
        return pa.ListArray.from_arrays(offsets, _convert_to_arrow(values.values))
    if values.dtype == tf.string:
        return pa.array(values.numpy(), pa.binary()).cast(pa.string())
    return pa.array(values.numpy())


class _PublicDatasetBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Builds one example per user, after the paper's filters. Times are in milliseconds."""

    VERSION = tfds.core.Version("1.0.0")
    dataset_name: ClassVar[str]

    @property
    def _public_dataset(self) -> public_datasets.PublicDataset:
        """The download URL, file name and default reader settings of this builder's dataset."""
        return public_datasets.DATASETS[self.dataset_name]

    @property
    def _download_name(self) -> str:
        """The file name in the download URL, or "" if there is no URL."""
        return (self._public_dataset.url or "").rpartition("/")[2]

    def _info(self) -> tfds.core.DatasetInfo:
        """Returns the TFDS `DatasetInfo`: the schema of one user's example, credit and homepage."""
        dataset = self._public_dataset
        names = [feature.name for feature in dataset.settings.get("features", ())]
        features = {name: tfds.features.Sequence(np.str_) for name in ("item", *names)}
        features |= {"user": np.str_, "time": tfds.features.Sequence(np.int64)}
        if dataset.user_file:
            features |= {feature.name: np.str_ for feature in public_datasets.TMALL_USER_FEATURES}
        return tfds.core.DatasetInfo(
            builder=self,
            description=dataset.credit,
            homepage=dataset.homepage,
            features=tfds.features.FeaturesDict(features),
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        """Returns TFDS's example generators: one split, "train", with one example per user.

        It reads the raw file from TFDS's manual directory, or else downloads it, and applies the
        dataset's preset filters. It raises `TfreqError` if there is neither such a file nor a
        download URL.
        """
        raw_path = self._find_manual_download(dl_manager)
        if not raw_path and not self._public_dataset.url:
            raise TfreqError(self.MANUAL_DOWNLOAD_INSTRUCTIONS)
        with tempfile.TemporaryDirectory() as directory:
            if not raw_path:
                # The file name gives the format, and TFDS puts a hash into a download's name.
                download = dl_manager.download(self._public_dataset.url)
                raw_path = download.copy(Path(directory, self._download_name))
            if raw_path.suffix == files.ARCHIVE_SUFFIX:
                raw_path = dl_manager.extract(raw_path)
            source = Source(str(raw_path), self.dataset_name, ties="file", crawlers="keep")
            listing, source = public_datasets.resolve_source(source)
            log = reading.read_files(listing, source)
        return {"train": self._generate_examples(log)}

    def _find_manual_download(self, dl_manager: tfds.download.DownloadManager) -> Any:
        """Returns the path of the dataset's raw file in TFDS's manual directory, or None.

        A compressed or archived file is used if there is no unpacked one. Several matches raise
        `TfreqError`.
        """
        try:
            paths = sorted(dl_manager.manual_dir.iterdir())
        except AssertionError:  # The directory is missing or empty.
            return None
        pattern = self._public_dataset.file
        # An unpacked file takes precedence, because a side table may be beside it.
        matches = [path for path in paths if fnmatch(path.name, pattern)]
        if not matches:
            matches = [
                path
                for path in paths
                if path.name in (self._download_name, pattern + files.ARCHIVE_SUFFIX)
                or files.strip_compression_suffix(Path(path.name)).match(pattern)
            ]
        if len(matches) > 1:
            names = " and ".join(path.name for path in matches)
            raise TfreqError(f"{dl_manager.manual_dir} has {names}. Keep only one of them there.")
        return matches[0] if matches else None

    def _generate_examples(self, log: InteractionLog) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yields `(user index, example)` for each user who has rows in `log`.

        An example has the user's id and attributes, and the sequences of items, item attributes and
        timestamps in milliseconds.
        """
        attribute_values = {feature: _decode_attribute(log, feature) for feature in log.features}
        item_ids = log.items.to_numpy(zero_copy_only=False)
        user_ids = log.users.to_pylist()
        offsets = np.searchsorted(log.rows["user"], np.arange(len(user_ids) + 1))
        for user in np.flatnonzero(np.diff(offsets)).tolist():
            rows = slice(offsets[user], offsets[user + 1])
            items = log.rows["item"][rows]
            example: dict[str, Any] = dict.fromkeys(self.info.features, "")
            example["user"] = user_ids[user]
            example["item"] = item_ids[items]
            example["time"] = np.round(log.rows["time"][rows] * 1000).astype("int64")
            for feature, values in attribute_values.items():
                example[feature.name] = values[items if feature.scope == "item" else user]
            yield user, example


def _decode_attribute(log: InteractionLog, feature: Feature) -> np.ndarray:
    """Returns the string value of `feature` for each item or user, with "" if it is missing.

    An attribute that is a column of the log is taken from the item's or user's earliest row.
    """
    column = log.features[feature]
    if attributes.is_row_attribute(log, feature):
        column = attributes.gather_values(log, feature, attributes.find_first_rows(log, feature))
    return np.append(column.values.to_numpy(zero_copy_only=False), "")[column.codes]


def _register_builder(
    name: str, dataset: public_datasets.PublicDataset
) -> type[_PublicDatasetBuilder]:
    """Creates and returns a TFDS dataset builder class for the public `dataset` called `name`.

    Creating the class registers it with TFDS: "ml-1m" becomes `tfreq_ml1m`.
    """
    file_names = " and ".join(filter(None, [dataset.file, dataset.user_file]))
    instructions = (
        f"Download {file_names} from {dataset.url or dataset.homepage} into TFDS's manual "
        "directory, by default ~/tensorflow_datasets/downloads/manual."
    )
    members = {
        "__module__": __name__,
        "dataset_name": name,
        "MANUAL_DOWNLOAD_INSTRUCTIONS": instructions,
    }
    return type("Tfreq" + name.replace("-", "").capitalize(), (_PublicDatasetBuilder,), members)


BUILDERS = {
    name: _register_builder(name, dataset) for name, dataset in public_datasets.DATASETS.items()
}
