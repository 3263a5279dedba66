"""A search over settings with Optuna, which is an extra. It never scores the test samples."""

import gc
import hashlib
import math
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import optuna
import pyarrow as pa
from optuna.trial import TrialState

from tfreq.artifacts import migrations
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.config import Config, parse_config
from tfreq.errors import BadSettingsError, TfreqError
from tfreq.training import cluster
from tfreq.utils import storage
from tfreq.utils.console import Console
from tfreq.utils.fingerprints import check_fingerprint
from tfreq.utils.lock import lock_directory
from tfreq.workflows.data_source import DataSource
from tfreq.workflows.run_context import create_run_context
from tfreq.workflows.training_run import run_validation
from tfreq.workflows.variants import SearchSpace

# The `repr` of a trial's value for each setting, because Optuna stores only plain values.
type TrialParameters = Mapping[str, str]


class HyperparameterSearch:
    """A resumable Optuna study over `space`, whose trials are runs in `output_directory`."""

    def __init__(
        self,
        config: Config,
        space: SearchSpace,
        data_source: DataSource,
        output_directory: str,
        console: Console,
    ) -> None:
        self._config = config
        self._data_source = data_source
        self._directory = Path(output_directory)
        self._console = console
        self._values_by_repr = {
            key: {repr(value): value for value in values} for key, values in space.items()
        }
        self._choices = {key: list(values) for key, values in self._values_by_repr.items()}
        self._strategy = cluster.create_default_strategy()
        # The metric of the first finished trial. Scores of different metrics cannot be ranked.
        self._search_metric: str | None = None

    def run(self, trial_count: int) -> pa.Table:
        """Runs the search up to `trial_count` distinct trials, and returns a table of them.

        The best trial is first, and its config is written to `best.gin`. It resumes a stored study,
        and stops early if the search space is exhausted. It raises `TfreqError` if no trial
        succeeded.
        """
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        trial_count = min(trial_count, math.prod(map(len, self._choices.values())))
        with lock_directory(str(self._directory)):
            study = self._open_study()
            tried_ids = self._run_trials(study, trial_count)
            self._write_best_config(study)
        best_config_path = self._directory / "best.gin"
        if not best_config_path.exists():
            raise TfreqError("No trial was finished, so there is no best config.")
        self._console.log_info(
            f"The best of {len(tried_ids)} trials validates at {study.best_value:.4f}: "
            f"{_format_parameters(study.best_params)}",
            f"To train and test it: python -m tfreq.train --config {best_config_path}",
        )
        return self._build_trial_table(study)

    def _run_trials(self, study: optuna.Study, trial_count: int) -> set[str]:
        """Trains trials until `study` has tried `trial_count` distinct combinations of settings.

        Interrupted trials are finished first. The result has the hash of each tried combination.
        """
        if completed_trials := study.get_trials(states=[TrialState.COMPLETE]):
            validation = self._read_validation(completed_trials[0].params) or {}
            self._search_metric = validation.get("monitored")
        tried_ids = {
            _compute_trial_id(trial.params) for trial in study.trials if trial.state.is_finished()
        }
        interrupted_trials = study.get_trials(states=[TrialState.RUNNING])
        distributions: dict[str, optuna.distributions.BaseDistribution] = {
            key: optuna.distributions.CategoricalDistribution(choices)
            for key, choices in self._choices.items()
        }
        while len(tried_ids) < trial_count:
            trial = interrupted_trials.pop() if interrupted_trials else study.ask(distributions)
            trial_id = _compute_trial_id(trial.params)
            is_new = trial_id not in tried_ids
            if is_new:
                self._train_trial(trial.params)
            score = self._read_score(trial.params)
            study.tell(trial.number, score, TrialState.FAIL if score is None else None)
            tried_ids.add(trial_id)
            self._write_best_config(study)
            if not is_new:  # the sampler may repeat itself, above all with settings that failed
                study.enqueue_trial(self._sample_untried_parameters(tried_ids))
        return tried_ids

    def _build_trial_table(self, study: optuna.Study) -> pa.Table:
        """Builds a table of the distinct finished trials, with the best validation score first.

        Its columns are the settings, `metric`, `score` and `best_epoch`. Failed trials come last.
        """
        trials = [trial for trial in study.trials if trial.state.is_finished()]
        trials.sort(key=lambda trial: math.inf if trial.value is None else -trial.value)
        records = {}
        for trial in trials:
            validation = self._read_validation(trial.params) or {}
            records[_compute_trial_id(trial.params)] = self._decode_parameters(trial.params) | {
                "metric": self._select_metric(validation) if validation else None,
                "score": trial.value,
                "best_epoch": validation.get("best_epoch"),
            }
        return pa.Table.from_pylist(list(records.values()))

    def _open_study(self) -> optuna.Study:
        """Creates or loads the Optuna study in the output directory's `study.sqlite`.

        It raises `TfreqError` if a stored study has another config, search space or data.
        """
        study = optuna.create_study(
            storage=f"sqlite:///{self._directory / 'study.sqlite'}",
            study_name="tfreq",
            direction="maximize",
            load_if_exists=True,
        )
        sampler_seed = self._config.training.seed + len(study.trials)
        study.sampler = optuna.samplers.TPESampler(seed=sampler_seed)
        fingerprints = {
            "config": self._config.fingerprint,
            "space": "\n".join(f"{key} = {choices}" for key, choices in self._choices.items()),
            "data": self._data_source.compute_identity(self._config),
        }
        stored_fingerprints = fingerprints | study.user_attrs
        stored_fingerprints["config"] = parse_config(stored_fingerprints["config"]).fingerprint
        run_formats = [
            RunDirectory(path).read_format() for path in self._directory.glob("trials/*")
        ]
        with migrations.explain_incomparable_runs(run_formats):
            for name, fingerprint in fingerprints.items():
                check_fingerprint(
                    "The search in this directory", name, stored_fingerprints[name], fingerprint
                )
        for name, fingerprint in fingerprints.items():
            study.set_user_attr(name, fingerprint)
        return study

    def _sample_untried_parameters(self, tried_ids: set[str]) -> dict[str, str]:
        """Samples a random combination of settings whose hash is not in `tried_ids`.

        Each value is a `repr` string, as Optuna stores it.
        """
        rng = random.Random(len(tried_ids))
        while True:
            parameters = {key: rng.choice(choices) for key, choices in self._choices.items()}
            if _compute_trial_id(parameters) not in tried_ids:
                return parameters

    def _decode_parameters(self, parameters: TrialParameters) -> dict[str, Any]:
        """Maps each setting's `repr` string in `parameters`, as Optuna stores it, to its value."""
        return {key: self._values_by_repr[key][text] for key, text in parameters.items()}

    def _build_config(self, parameters: TrialParameters) -> Config:
        """Returns the base config with the settings of `parameters`."""
        return self._config.override_settings(self._decode_parameters(parameters))

    def _get_trial_directory(self, parameters: TrialParameters) -> RunDirectory:
        """Returns the trial's directory. It is named by its settings, so that it can resume."""
        return RunDirectory(self._directory / "trials" / _compute_trial_id(parameters))

    def _read_validation(self, parameters: TrialParameters) -> dict[str, Any] | None:
        """Reads the validation summary of the trial with `parameters`, or None if it has none yet.

        It has the metrics (`valid`), the early stopping metric's name (`monitored`) and
        `best_epoch`.
        """
        path = self._get_trial_directory(parameters).validation_path
        return storage.read_json(path) if storage.exists(path) else None

    def _train_trial(self, parameters: TrialParameters) -> None:
        """Trains and validates a model with the settings `parameters`, unless that was done before.

        A `BadSettingsError` is only printed, so that the search goes on. Any other error is raised.
        """
        if self._read_validation(parameters):
            return
        self._console.log_info(_format_parameters(parameters))
        try:
            context = create_run_context(
                self._build_config(parameters),
                self._get_trial_directory(parameters).path,
                self._strategy,
                self._console.quiet,
            )
            run_validation(context, self._data_source)
        except BadSettingsError as error:
            self._console.log_info(f"The trial failed: {error}")
        gc.collect()

    def _read_score(self, parameters: TrialParameters) -> float | None:
        """Reads the validation score of the trial with `parameters`, or None if it has none.

        The first trial that has one sets the metric by which all trials are ranked.
        """
        validation = self._read_validation(parameters)
        if not validation:
            return None
        self._search_metric = self._search_metric or validation["monitored"]
        return validation["valid"][self._select_metric(validation)]

    def _select_metric(self, validation: Mapping[str, Any]) -> str:
        """Returns the name of the metric that scores the trial with the summary `validation`.

        It is the early stopping metric of the search's first finished trial. If this trial has no
        value for that, it is its own early stopping metric.
        """
        if self._search_metric and validation["valid"].get(self._search_metric) is not None:
            return self._search_metric
        return validation["monitored"]

    def _write_best_config(self, study: optuna.Study) -> None:
        """Writes the config of the best trial to `best.gin`, if any trial has completed.

        It is the completed trial of `study` with the highest validation score.
        """
        if study.get_trials(states=[TrialState.COMPLETE]):
            config = self._build_config(study.best_params)
            storage.write_bytes(str(self._directory / "best.gin"), config.text)


def _compute_trial_id(parameters: TrialParameters) -> str:
    """Computes a short hash of `parameters`, which names the trial's directory."""
    return hashlib.sha256(repr(sorted(parameters.items())).encode()).hexdigest()[:10]


def _format_parameters(parameters: TrialParameters) -> str:
    """Formats a trial's hyperparameters `parameters` as `name = value, name = value`."""
    return ", ".join(f"{key} = {text}" for key, text in parameters.items())
