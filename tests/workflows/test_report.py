"""The report of a run and the `analyse` command, for a next-item model and a click model."""

import html.parser
import re

import numpy as np
import pandas as pd
import pytest

import tfreq
from tests.helpers import CONFIGS, build_tiny_bindings, generate_click_log, read_metrics, write_csv
from tfreq import analyse
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.evaluation import noise, slices
from tfreq.workflows.evaluate import evaluate
from tfreq.workflows.finished_run import FinishedRun

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_xla")]

# Item ids that would be interpreted as HTML, or as Matplotlib's math text, if not escaped.
ITEM_ID_TEMPLATE = "<script>alert('{}')</script>$^$"
MAX_LENGTH = 6


class ParsedPage(html.parser.HTMLParser):
    """The tag names, the text and the referenced URLs of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.text = ""
        self.urls = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def get_reported_score(metrics):
    """Returns NDCG@10 for a next-item model, and GAUC for a click model."""
    return metrics["NDCG@10"] if "NDCG@10" in metrics else metrics["GAUC"]


@pytest.fixture(scope="module", params=["hytifrec", "fedin"])
def run(request, tmp_path_factory, no_export):
    """A run directory with a report. Its log, with markup in the ids, is `log.csv` beside it."""
    directory = tmp_path_factory.mktemp("report")
    log = generate_click_log()
    log["item"] = log["item"].map(ITEM_ID_TEMPLATE.format)
    items = pd.DataFrame({"item": log["item"].unique(), "title": "<b>Amélie</b>"})
    items_path = write_csv(items, directory / "items.csv")
    log_path = write_csv(log, directory / "log.csv")
    bindings = build_tiny_bindings(
        request.param, f"Source.item_table = {items_path!r}", "Run.report = True"
    )
    tfreq.fit(log_path, CONFIGS[request.param], directory / "run", bindings=bindings, quiet=True)
    return directory / "run"


@pytest.fixture(scope="module")
def first_stage(run):
    """The finished `run` without its reranker, which is what `analyse` studies."""
    run_directory = RunDirectory(run)
    return FinishedRun(run_directory, run_directory.load_model().drop_reranker(), quiet=True)


@pytest.fixture(scope="module")
def evaluated(first_stage):
    """The predictions of `first_stage` for its test samples."""
    return evaluate(first_stage)


def test_report_is_self_contained_and_escapes_data(run):
    page = ParsedPage(run / "report.html")
    assert not page.tags & {"script", "b", "link"}
    assert "<b>Amélie</b> (<script>alert('i" in page.text
    assert len(page.urls) >= 6
    assert all(url.startswith("data:") for url in page.urls)


def test_report_has_the_scores_and_sections_of_its_task(run):
    text = ParsedPage(run / "report.html").text
    metrics = read_metrics(run)["test"]
    assert f"{get_reported_score(metrics):.4f} ±" in text
    for title in "Learning curves", "By history length", "Spectral entropy", "Learned filters":
        assert title in text
    assert "95% interval of the difference" in text
    assert ("Test, serving_default" in text) == ("serving_default_NDCG@10" in metrics)
    assert ("Calibration" in text) == ("AUC" in metrics)


def test_analyse_scores_each_branch_and_does_not_overwrite(run, evaluated, command, tmp_path):
    output_path = tmp_path / "page.html"
    printed = command(analyse, "--run", run, "--out", output_path)
    noiseless_scores = re.findall(r"\| (?:drop|replace) +\| (\S+) ± \S+ +\|.*\| \S+ ±", printed)
    expected = get_reported_score(evaluated.compute_metrics())
    assert len(noiseless_scores) == 6
    assert float(noiseless_scores[0]) == pytest.approx(expected, abs=1e-4)
    assert len(set(noiseless_scores)) == 3  # the whole model, and each of two branches
    assert "By transition frequency" in ParsedPage(output_path).text
    with pytest.raises(SystemExit, match="already exists"):
        command(analyse, "--run", run, "--out", output_path)


@pytest.mark.parametrize("kind", noise.NOISE_KINDS)
def test_noise_corrupts_events_at_its_rate_and_keeps_padding(evaluated, kind):
    task = evaluated.evaluation.task
    indices = np.arange(len(evaluated.samples))
    batch = task.build_batch(evaluated.samples, indices, MAX_LENGTH)
    clean_history = batch["inputs"]["history"][..., 0].copy()
    noise.corrupt_histories(task, kind, 0.4, batch, indices)
    noisy_history = batch["inputs"]["history"][..., 0]
    mask = clean_history > 0
    assert np.mean(noisy_history[mask] != clean_history[mask]) == pytest.approx(0.4, abs=0.06)
    assert not noisy_history[~mask].any()
    assert noisy_history[mask].all() == (kind == "replace")


def test_transition_slices_count_the_pairs_that_training_lacks(run, evaluated):
    task = evaluated.evaluation.task
    log = pd.read_csv(run.parent / "log.csv")
    log["previous_item"] = log.groupby("user")["item"].shift(fill_value="")
    train_rows = log[log["time"] <= task.dataset.trained_rows.end_time]
    train_pairs = set(zip(train_rows["previous_item"], train_rows["item"], strict=True))

    results = evaluated.build_results()
    item_ids = np.array(["", "", *task.schema.catalog.ids.to_pylist()])
    histories = task.dataset.events.gather_histories(results.samples.start, results.samples.end, 1)
    previous_items = histories[0][results.sample_indices, 0]
    test_pairs = zip(item_ids[previous_items], item_ids[results.items], strict=True)
    unseen_pair_count = sum(pair not in train_pairs for pair in test_pairs)

    _, *rows = slices.slice_by_transition_frequency(task, results).table
    assert rows[0][:2] == ["0", str(unseen_pair_count)]
    for _, sample_count, score, *_ in rows:
        if int(sample_count.replace(",", "")) < 30:
            assert score == "n/a"


def test_noise_curves_subsample_whole_users(first_stage, evaluated, monkeypatch):
    samples = evaluated.samples
    *_, metric = evaluated.build_results().estimate_metrics()
    max_sample_count = len(samples) // 2
    scored_users = []
    evaluation_class = type(evaluated.evaluation)
    build_results = evaluation_class.build_results

    def record_users(evaluation, scored_samples, outputs):
        scored_users.append(scored_samples.user)
        return build_results(evaluation, scored_samples, outputs)

    monkeypatch.setattr(noise, "MAX_SAMPLES", max_sample_count)
    monkeypatch.setattr(evaluation_class, "build_results", record_users)
    noise.measure_noise_curves(first_stage.trained.model, evaluated.evaluation, samples, metric, 32)
    users = scored_users[0]
    assert max_sample_count <= len(users) < max_sample_count + np.bincount(samples.user).max()
    assert np.array_equal(users, samples.user[np.isin(samples.user, users)])
    assert all(np.array_equal(other_users, users) for other_users in scored_users)
