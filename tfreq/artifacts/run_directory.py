"""The directory in which a run stores its results. docs/run-folder.md describes the format."""

import os
from typing import Any

from tfreq.artifacts import migrations
from tfreq.artifacts.model_files import read_model_files, write_model_files
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.errors import TfreqError
from tfreq.models.registry import ModelReference
from tfreq.training.checkpoints import Checkpoints
from tfreq.utils import storage

BEFORE_REFIT = "before_refit"
MANIFEST_FILE = "run.json"
METRICS_FILE = "metrics.json"


class RunDirectory:
    """The paths of one run's files, and the methods that save and load its model.

    Args:
        path: A local directory, or the URL of one in an object store.

    Attributes:
        config_path: The path of `config.gin`.
        metrics_path: The path of `metrics.json`, which is written last.
        validation_path: The path of the validation metrics, which a trial of a search stores in
            place of a model.
        report_path: The path of `report.html`.
        checkpoint_directory: The directory of checkpoints, which exists while the run is
            unfinished.
        tensorboard_directory: The directory of TensorBoard summaries.
        saved_model_directory: The directory of the SavedModel versions.
    """

    def __init__(self, path: object) -> None:
        expanded_path = os.path.expanduser(str(path).removeprefix("file://"))
        self.path = expanded_path.rstrip("/") or "/"
        self.config_path = storage.join(self.path, "config.gin")
        self.metrics_path = storage.join(self.path, METRICS_FILE)
        self.validation_path = storage.join(self.path, "validation.json")
        self.report_path = storage.join(self.path, "report.html")
        self.checkpoint_directory = storage.join(self.path, "checkpoints")
        self.tensorboard_directory = storage.join(self.path, "tensorboard")
        self.saved_model_directory = storage.join(self.path, "saved_model")
        self._manifest_path = storage.join(self.path, MANIFEST_FILE)

    @property
    def is_finished(self) -> bool:
        """Whether the run has written `metrics.json`, its last file."""
        return storage.exists(self.metrics_path)

    @property
    def is_resumable(self) -> bool:
        """Whether the run has checkpoints and the config that they belong to."""
        return storage.exists(self.checkpoint_directory) and storage.exists(self.config_path)

    @property
    def before_refit(self) -> "RunDirectory":
        """The subdirectory with the model as it was evaluated on the test split.

        It was saved before the refit, the final training that includes the held-out data.
        """
        return RunDirectory(storage.join(self.path, BEFORE_REFIT))

    def read_config(self) -> str:
        """Returns the text of `config.gin`."""
        return storage.read_bytes(self.config_path).decode()

    def read_format(self) -> migrations.RunFormat:
        """Returns the format version and compatibility settings of the release that began the run.

        Returns `CURRENT_FORMAT` if the directory has no `run.json`.
        """
        if not storage.exists(self._manifest_path):
            return migrations.CURRENT_FORMAT
        config_text = self.read_config() if storage.exists(self.config_path) else ""
        return migrations.get_run_format(self._read_manifest(), config_text)

    def open_checkpoints(self, stage_name: str, is_chief: bool) -> Checkpoints:
        """Returns the reader and writer of the checkpoints in the subdirectory `stage_name`.

        The name is "" for the main training, and "refit" for the final training that includes the
        held-out data. The object writes only if `is_chief`.
        """
        directory = storage.join(self.checkpoint_directory, stage_name)
        return Checkpoints(directory, is_chief, convert_array=migrations.migrate_checkpoint_array)

    def check_writable(self) -> None:
        """Raises `TfreqError` unless the directory is new, empty, or holds an unfinished run.

        Hidden files are ignored. An unfinished run in an unsupported format raises too. File system
        permissions are not checked.
        """
        # A single listing decides, because another worker may be writing files concurrently.
        file_names = storage.list_names(self.path)
        if METRICS_FILE in file_names:
            raise TfreqError(f"{self.path} already holds a finished run. Choose another --out.")
        if MANIFEST_FILE in file_names:
            self._read_manifest()  # rejects an unsupported format
        elif any(not name.startswith((".", MANIFEST_FILE)) for name in file_names):
            raise TfreqError(f"{self.path} holds other files. Choose a new directory as --out.")

    def initialize_run(self, config_text: str) -> None:
        """Writes `config_text` to `config.gin`, and the current format version to `run.json`.

        A resumed run keeps its existing `run.json`, and so its format version.
        """
        if not (self.is_resumable and storage.exists(self._manifest_path)):
            storage.write_json(self._manifest_path, {"format_version": migrations.FORMAT_VERSION})
        storage.write_bytes(self.config_path, config_text)

    def save_model(self, trained: TrainedModel) -> None:
        """Writes the files of `trained` in the current format, and then the manifest `run.json`."""
        manifest = {
            "format_version": migrations.FORMAT_VERSION,
            "initial_format_version": self.read_format().version,
            **write_model_files(trained, self.path),
        }
        storage.write_json(self._manifest_path, manifest)

    def load_model(self, model: ModelReference | None = None) -> TrainedModel:
        """Loads the final trained model of this run, which an earlier release may have written.

        Raises `TfreqError` if the directory holds no finished run, if its format version is not
        supported, if a file is corrupt, or if the model's class or one of its ranking features is
        unavailable.

        Args:
            model: The model's class or its name. It is required if that is not part of tfreq.
        """
        if not storage.exists(self._manifest_path):
            raise TfreqError(f"{self.path} is not a run directory: it has no {MANIFEST_FILE}.")
        manifest = self._read_manifest()
        if self.is_finished:
            return read_model_files(manifest, self.path, model)
        if self.path.endswith(f"/{BEFORE_REFIT}"):
            raise TfreqError(
                f"{self.path} is not a run. It holds the model from before the refit of the run in "
                f"{self.path.removesuffix(f'/{BEFORE_REFIT}')}, whose `evaluate` tests it. To "
                "serve that model, train with --no-refit."
            )
        raise TfreqError(
            f"The run in {self.path} is not finished. Run its command again to resume it."
        )

    def load_before_refit(self, model: ModelReference | None = None) -> TrainedModel | None:
        """Loads the model as it was evaluated on the test split, before the refit.

        The refit is the final training, which includes the held-out data. Returns None if the run
        has no such model. `model` is the model's class or its name, which is required if that class
        is not part of tfreq.
        """
        directory = self.before_refit
        if not storage.exists(directory._manifest_path):
            return None
        return read_model_files(directory._read_manifest(), directory.path, model)

    def _read_manifest(self) -> dict[str, Any]:
        """Returns the contents of `run.json`, migrated to the keys of the current format.

        Raises `TfreqError` if its format version is not supported.
        """
        manifest = storage.read_json(self._manifest_path)
        migrations.check_format_version(manifest.get("format_version"), self.path)
        return migrations.migrate_manifest(manifest)
