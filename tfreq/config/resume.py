"""Reconciles the config of a command with that of the unfinished run that the command resumes."""

import dataclasses

from tfreq.artifacts.migrations import CURRENT_FORMAT, RunFormat
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.config.reading import parse_config, parse_stored_values
from tfreq.config.settings import Config, compute_config_fingerprint
from tfreq.utils.fingerprints import check_fingerprint

_RUN_DESCRIPTION = "The unfinished run in this directory"


@dataclasses.dataclass(frozen=True)
class ResolvedConfig:
    """The settings with which a new or resumed run proceeds.

    Attributes:
        training_config: The config to train with.
        text: The text to store as `config.gin`.
        test_config: The config from which to rebuild the test samples, if the release that
            started the run built different samples than today's.
        run_format: The format of the release that started the run.
    """

    training_config: Config
    text: str
    test_config: Config | None = None
    run_format: RunFormat = CURRENT_FORMAT

    @property
    def fingerprint(self) -> str:
        """The config as gin text for comparing runs, without settings that cannot change results.

        Data paths are an example of those. It is not a hash.
        """
        return compute_config_fingerprint(self.text)


def resolve_run_config(run_directory: RunDirectory, config: Config) -> ResolvedConfig:
    """Returns the config to train with in `run_directory`, and the gin text to store there.

    An unfinished run that an earlier release started keeps its stored values for the settings that
    have been added or have changed their default since, so that its original command resumes it.
    Any other run uses `config` unchanged.

    Raises:
        TfreqError: If a run of an earlier release differs from `config` in another setting.
    """
    run_format = run_directory.read_format() if run_directory.is_resumable else CURRENT_FORMAT
    if run_format is CURRENT_FORMAT:
        return ResolvedConfig(training_config=config, text=config.text)
    stored_text = run_directory.read_config()
    config = _restore_release_settings(config, stored_text, run_format)
    if not run_format.sampling_settings:
        return ResolvedConfig(training_config=config, text=stored_text, run_format=run_format)
    return ResolvedConfig(
        training_config=config.override_settings(run_format.sampling_settings),
        text=stored_text,
        test_config=config,
        run_format=run_format,
    )


def check_same_config(run_directory: RunDirectory, config_text: str) -> None:
    """Raises `TfreqError` if `config_text` differs from the config of the run to be resumed.

    Settings that cannot change results, such as data paths, are ignored. A setting that the stored
    config lacks counts as having its default, so that a new setting does not block a resume.
    """
    stored_text = run_directory.read_config()
    if compute_config_fingerprint(stored_text) == compute_config_fingerprint(config_text):
        return
    _check_same_model(stored_text, config_text)
    stored_fingerprint = parse_config(stored_text).fingerprint
    check_fingerprint(
        _RUN_DESCRIPTION, "config", stored_fingerprint, compute_config_fingerprint(config_text)
    )


def _check_same_model(stored_text: str, config_text: str) -> None:
    """Raises `TfreqError` if two configs name different models, without importing either one."""
    stored_model = parse_stored_values(stored_text).get("Run.model")
    requested_model = parse_stored_values(config_text).get("Run.model")
    if stored_model != requested_model:
        check_fingerprint(
            _RUN_DESCRIPTION,
            "config",
            compute_config_fingerprint(stored_text),
            compute_config_fingerprint(config_text),
        )


def _restore_release_settings(config: Config, stored_text: str, run_format: RunFormat) -> Config:
    """Returns `config` adjusted to resume a run that an earlier release of tfreq started.

    `run_format` lists the settings that were added or changed their default since that release.
    Each gets the value that it had in the run, whose stored gin config is `stored_text`.

    Raises:
        TfreqError: If the result differs from the stored config in a setting that can change
            results, other than `run_format.rebindable_settings`, such as `Source.columns`.
    """
    _check_same_model(stored_text, config.text)
    stored_keys = parse_stored_values(stored_text).keys()
    implied_values = {
        key: value for key, value in run_format.implied_settings.items() if key not in stored_keys
    }
    stored_config = parse_config(stored_text, values=implied_values)

    original_values = stored_config.get_values()
    command_values = config.get_values()
    restored_values = {
        key: original_values[key]
        for key in (*run_format.implied_settings, *run_format.retuned_settings)
        if key in original_values and key in command_values
    }
    config = config.override_settings(restored_values)

    rebound_values = {
        key: command_values[key]
        for key in run_format.rebindable_settings
        if command_values.get(key) is not None
    }
    stored_config = stored_config.override_settings(rebound_values)
    check_fingerprint(_RUN_DESCRIPTION, "config", stored_config.fingerprint, config.fingerprint)
    return config
