"""The papers' analyses of finished runs, and of sweeps."""

import contextlib
import dataclasses
import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from tfreq.artifacts.run_directory import RunDirectory
from tfreq.config import parse_stored_values
from tfreq.errors import TfreqError
from tfreq.evaluation import noise, slices, spectra, sweeps
from tfreq.evaluation.page import render_page
from tfreq.evaluation.sections import Section, format_markdown_table
from tfreq.models.registry import ModelReference, find_model
from tfreq.utils import storage
from tfreq.utils.console import Console
from tfreq.workflows.evaluate import evaluate
from tfreq.workflows.finished_run import FinishedRun
from tfreq.workflows.options import Path, Table

# The prefixes of the settings that get no sensitivity curve.
IGNORED_SETTINGS = ("Training.seed", "Source.path", "Run.")


def analyse(
    runs: Path | Sequence[Path] = (),
    out: Path = "analysis.html",
    *,
    sweep: Path | None = None,
    data: Table = None,
    models: Sequence[ModelReference] = (),
    quiet: bool = False,
) -> list[tuple[str, pa.Table]]:
    """Runs the analyses of the HyTiFRec and FEDIN papers, as `python -m tfreq.analyse` does.

    They show the spectral entropy of attention, the learned frequency filters, and the test metrics
    by item transition frequency and with corrupted histories. Their charts are written to an HTML
    page. The result is a list of (title, table) pairs, in which each Arrow table holds formatted
    strings.

    Args:
        runs: One or more finished runs.
        out: The HTML file to write.
        sweep: In place of `runs`, the directory of a comparison or a search. The analysis then
            shows how the validation score depends on each setting.
        data: A newer log than the runs' own, as a path or a data frame.
        models: The names or classes of the runs' models, where they are not part of tfreq.
        quiet: Whether to print nothing.
    """
    run_paths = [runs] if isinstance(runs, str | os.PathLike) else runs
    if bool(run_paths) == bool(sweep):
        raise TfreqError("Pass either finished runs, or the directory of a sweep.")
    out = os.path.expanduser(out)
    if storage.exists(out):
        raise TfreqError(f"{out} already exists. Choose another --out.")
    for model in models:
        find_model(model)
    console = Console(quiet)
    pending_sections: Iterable[Section]
    if sweep:
        pending_sections = _analyze_sweep(os.fspath(sweep))
    else:
        pending_sections = _analyze_runs([os.fspath(path) for path in run_paths], data, quiet)
    sections = []
    for section in pending_sections:
        sections.append(section)
        if section.table:
            console.log_info(section.title, "", format_markdown_table(section.table), "")
    storage.write_bytes(out, render_page("Analysis", sections))
    console.log_info(f"The charts are in {out}")
    return [(section.title, _convert_table(section.table)) for section in sections if section.table]


def _convert_table(table: Sequence[Sequence[str]]) -> pa.Table:
    """Converts a section's `table`, whose first row is the header, to an Arrow table of text."""
    header, *rows = table
    columns = [pa.array([row[index] for row in rows], pa.string()) for index in range(len(header))]
    return pa.table(columns, names=list(header))


def _analyze_sweep(directory: str) -> list[Section]:
    """Builds report sections of the validation metric by each setting that a sweep varies.

    It reads all finished runs and search trials below `directory`, and raises `TfreqError` if no
    setting can be charted. Seeds, data paths and `Run` settings are ignored. Outside a search, only
    runs that differ in exactly one setting are compared.
    """
    summaries = []
    is_search = False
    for path in storage.list_files(directory):
        run = RunDirectory(posixpath.dirname(path))
        if path not in (run.metrics_path, run.validation_path):
            continue
        settings = {
            key: value
            for key, value in parse_stored_values(run.read_config()).items()
            if not key.startswith(IGNORED_SETTINGS)
        }
        summaries.append(sweeps.RunSummary(settings, storage.read_json(path)))
        is_search |= path == run.validation_path
    sections = sweeps.build_sensitivity_sections(summaries, is_search)
    if not sections:
        raise TfreqError(f"{directory} holds no finished runs that differ in a setting.")
    return sections


def _analyze_runs(run_paths: Sequence[str], data: Table, quiet: bool) -> Iterator[Section]:
    """Tests the finished runs at `run_paths`, and yields the sections of the analysis report.

    Each run gets charts of its attention's spectral entropy and of any learned frequency filters.
    Unless `data` is a newer log, it also gets metrics by how often the (last item, target) pair
    occurs in training. The last section has all runs' metrics with history events dropped or
    replaced, and for a single run also those of each branch of its network alone. It leaves out the
    runs whose test metrics are undefined.
    """
    curves: dict[str, noise.NoiseCurves] = {}
    metric_names = []
    for path in run_paths:
        directory = RunDirectory(path)
        run = FinishedRun(directory, directory.load_model(), data, quiet=True)
        tested = evaluate(run)
        model = run.trained.model
        task = tested.evaluation.task
        results = tested.build_results()
        sections = spectra.build_attention_entropy_sections(model, task, results)
        sections += spectra.build_filter_response_sections(model)
        if not run.has_new_data:  # a newer log does not say what training has seen
            sections.append(slices.slice_by_transition_frequency(task, results))
        for section in sections:
            yield dataclasses.replace(section, title=f"{section.title}: {path}")
        defined_metrics = list(results.estimate_metrics())
        if not defined_metrics:
            continue
        metric = defined_metrics[-1]
        metric_names.append(metric)
        branches = model.get_branch_overrides() if len(run_paths) == 1 else ()
        for branch in None, *branches:
            name = f"{branch} branch alone" if branch else path
            branch_scope = model.isolate_branch(branch) if branch else contextlib.nullcontext()
            with branch_scope, Console(quiet, stderr=True).track_progress(f"Noise: {name}", None):
                curves[name] = noise.measure_noise_curves(
                    model, tested.evaluation, tested.samples, metric, run.config.training.batch_size
                )
    if curves:
        yield noise.build_noise_section(curves, " or ".join(dict.fromkeys(metric_names)))
