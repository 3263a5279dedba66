"""The released run formats, and how a run of each one differs from a run that starts today."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tfreq.artifacts.migrations import settings
from tfreq.errors import TfreqError

FORMAT_VERSION = 6


@dataclasses.dataclass(frozen=True)
class RunFormat:
    """The behavior of the runs that one release started. The defaults describe today's runs.

    Attributes:
        version: The format version of that release.
        implied_settings: Values, by `Name.setting`, that reproduce the release's behavior for
            settings that it did not have, where today's default does not.
        retuned_settings: The settings whose defaults or shipped values have changed since. A
            resumed run keeps its stored values for them.
        rebindable_settings: The settings that a resuming command may add, because today's reader
            can require them. The data fingerprint still guards the samples.
        sampling_settings: The settings that reproduce the release's samples, if today's differ.
            A run finishes training with them, and is then tested without them.
        prediction_source_settings: The `Source` fields with which the run's model must read a
            log for prediction.
        replaced_monitors: Maps today's first early-stopping metric to the release's metrics.
        stores_row_keys: Whether a run stores the hashes of its training rows where a time cutoff
            does not identify them.
        funnel_order: The default order of a funnel of two such runs: `fitted`, or `click`.
    """

    version: int
    implied_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    retuned_settings: Sequence[str] = ()
    rebindable_settings: Sequence[str] = ()
    sampling_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    prediction_source_settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    replaced_monitors: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    stores_row_keys: bool = True
    funnel_order: str = "fitted"

    def select_monitors(self, default_monitors: Sequence[str]) -> tuple[str, ...]:
        """Returns the early-stopping metrics that runs of this format's release use.

        `default_monitors` are the current release's. They are returned unless that release
        monitored other metrics, such as GAUC in place of AUC.
        """
        return self.replaced_monitors.get(default_monitors[0], tuple(default_monitors))


_READER_SETTINGS = ("Source.columns", "Source.features")
_GAUC_BEFORE_AUC = {"AUC": ("GAUC", "AUC")}

CURRENT_FORMAT = RunFormat(version=FORMAT_VERSION)
_FORMAT_5 = RunFormat(
    version=5,
    implied_settings=settings.FORMAT_5_IMPLIED_SETTINGS,
    rebindable_settings=_READER_SETTINGS,
    replaced_monitors=_GAUC_BEFORE_AUC,
    funnel_order="click",
)
_FORMAT_1 = RunFormat(
    version=1,
    implied_settings=settings.FORMAT_1_IMPLIED_SETTINGS,
    retuned_settings=settings.FORMAT_1_RETUNED_SETTINGS,
    rebindable_settings=_READER_SETTINGS,
    sampling_settings=settings.FORMAT_1_SAMPLING_SETTINGS,
    prediction_source_settings={"ties": "file"},
    replaced_monitors=_GAUC_BEFORE_AUC,
    stores_row_keys=False,
    funnel_order="click",
)
_FORMATS_BY_VERSION = {
    run_format.version: run_format for run_format in (_FORMAT_1, _FORMAT_5, CURRENT_FORMAT)
}


def check_format_version(version: object, run_path: str) -> None:
    """Raises `TfreqError` unless this release reads runs of format `version`."""
    if version in tuple(_FORMATS_BY_VERSION):
        return
    supported_versions = ", ".join(map(str, _FORMATS_BY_VERSION))
    if version in range(1, FORMAT_VERSION):
        remedy = "That format was never released. Train the model again in a new directory."
    else:
        remedy = "Upgrade tfreq."
    raise TfreqError(
        f"{run_path} has format version {version}, and this tfreq reads the versions "
        f"{supported_versions}. {remedy}"
    )


def get_run_format(manifest: Mapping[str, Any], config_text: str) -> RunFormat:
    """Returns the format of the tfreq release that started a training run.

    It holds the format version, and the settings that reproduce that release's behavior. A run that
    is marked as format 5 counts as format 1 if `config_text` appears to be of format 1.

    Args:
        manifest: The contents of the run's `run.json`, after `migrate_manifest`.
        config_text: The run's `config.gin`, or an empty string if it has none.
    """
    version = manifest["initial_format_version"]
    # Release 053a9a6 stamped its own version on the format 1 runs that it resumed.
    setting_keys = {line.partition(" = ")[0] for line in config_text.splitlines()}
    if version == _FORMAT_5.version and settings.is_format_1_config(setting_keys):
        return _FORMAT_1
    return _FORMATS_BY_VERSION[version]


@contextlib.contextmanager
def explain_incomparable_runs(run_formats: Iterable[RunFormat]) -> Iterator[None]:
    """Context manager that explains why a model comparison or hyperparameter search cannot resume.

    If any of its runs came from tfreq 0.1.0, which built different samples from a log, a
    `TfreqError` in the block is re-raised with that cause. Otherwise it propagates unchanged.

    Args:
        run_formats: The formats of the runs that the comparison or the search has so far.
    """
    try:
        yield
    except TfreqError as error:
        if not any(run_format.sampling_settings for run_format in run_formats):
            raise
        # The last line advises resuming with the earlier settings, which cannot work here.
        difference = str(error).rpartition("\n")[0]
        raise TfreqError(
            "tfreq 0.1.0 began the work in this directory. It built different samples from a log, "
            "so its scores cannot be compared with new ones. Its results can still be opened, but "
            f"to train more, choose another --out.\n\n{difference}"
        ) from None
