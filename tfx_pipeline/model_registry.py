"""The record of blessed models, which a new candidate starts from and is compared with.

Files in the pipeline's root directory hold it, because Kubeflow cannot run TFX's resolvers.
"""

from typing import Any

from tfreq.artifacts.run_directory import RunDirectory
from tfreq.errors import TfreqError
from tfreq.utils import storage

# Lists the URIs of the blessed model artifacts, oldest first.
BLESSED_FILE = "blessed.json"
# Maps each blessed candidate to its refit, which is the model that was served.
REFITS_FILE = "refits.json"
# In a candidate's artifact. `recipe` is a digest of the data and the settings that it came from,
# `blessed` is the model to compare it with, and `later_rows` counts the rows that were newer than
# its training.
ORIGIN_FILE = "origin.json"
# The property in which a blessing names its model, as TFX defines it.
MODEL_PROPERTY = "current_model"


def get_run_directory(model_uri: str) -> RunDirectory:
    """Returns the run directory inside the model artifact at `model_uri`."""
    return RunDirectory(storage.join(model_uri, "run"))


def read_origin(model_uri: str) -> dict[str, Any]:
    """Reads the record that the Trainer stored with the model artifact at `model_uri`.

    `recipe` is a hash of its data and settings, `blessed` is the URI of the model to compare it
    with, and `later_rows` counts the log's rows that were newer than its training rows.
    """
    return storage.read_json(storage.join(model_uri, ORIGIN_FILE))


def find_latest_blessed(root: str, recipe: str | None) -> str | None:
    """Returns the URI of the latest blessed model in the pipeline directory `root`, or None.

    Models whose hash of data and settings equals `recipe` are skipped, as are older ones whose run
    is missing. A repeated run then has the inputs of the first, and comes from the cache. Otherwise
    it would find its own model, and train again.

    Raises:
        TfreqError: If the latest blessed model is missing, as a worse one could then pass the gate.
    """
    model_uris = _read_blessed_uris(root)
    if model_uris and not get_run_directory(model_uris[-1]).is_finished:
        raise TfreqError(
            f"The blessed model is no longer in {model_uris[-1]}. Put it back, or choose another "
            "--root."
        )
    for model_uri in reversed(model_uris):
        if not get_run_directory(model_uri).is_finished:
            continue
        if not recipe or read_origin(model_uri)["recipe"] != recipe:
            return model_uri
    return None


def record_blessed(root: str, model_uri: str) -> None:
    """Appends `model_uri` to the list of blessed models in the pipeline directory `root`."""
    storage.write_json(storage.join(root, BLESSED_FILE), [*_read_blessed_uris(root), model_uri])


def record_refit(root: str, candidate_uri: str, refit_uri: str) -> None:
    """Records in the directory `root` that the model `refit_uri` is a refit of `candidate_uri`.

    A refit is the tested model after further training on its validation and test rows.
    """
    refit_uris = _read_refit_uris(root) | {candidate_uri: refit_uri}
    storage.write_json(storage.join(root, REFITS_FILE), refit_uris)


def find_refit(root: str, candidate_uri: str) -> RunDirectory | None:
    """Returns the run directory of the refit of the model artifact `candidate_uri`.

    A refit is that model after further training on its validation and test rows. The result is None
    if the pipeline directory `root` has no record of one, or that run is not finished.
    """
    refit_uri = _read_refit_uris(root).get(candidate_uri)
    if not refit_uri:
        return None
    directory = get_run_directory(refit_uri)
    return directory if directory.is_finished else None


def restore_blessed_record(root: str, metadata_store: Any) -> None:
    """Rebuilds a missing list of blessed models in the directory `root` from ML Metadata."""
    if _read_blessed_uris(root):
        return
    blessings = metadata_store.get_artifacts_by_type("ModelBlessing")
    model_uris = []
    for blessing in sorted(blessings, key=lambda artifact: artifact.id):
        properties = blessing.custom_properties
        if MODEL_PROPERTY in properties and properties["blessed"].int_value:
            model_uris.append(properties[MODEL_PROPERTY].string_value)
    if model_uris:
        storage.write_json(storage.join(root, BLESSED_FILE), model_uris)


def _read_refit_uris(root: str) -> dict[str, str]:
    """Reads the map from each blessed model's URI to that of its refit, from the directory `root`.

    A refit is that model after further training on its validation and test rows. The map is empty
    if `REFITS_FILE` does not exist.
    """
    path = storage.join(root, REFITS_FILE)
    return storage.read_json(path) if storage.exists(path) else {}


def _read_blessed_uris(root: str) -> list[str]:
    """Reads the URIs of the blessed models, oldest first, from the pipeline directory `root`.

    The list is empty if `BLESSED_FILE` does not exist.
    """
    path = storage.join(root, BLESSED_FILE)
    return storage.read_json(path) if storage.exists(path) else []
