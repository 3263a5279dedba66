"""A run reports what requests without times or impressions score in serving."""

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import tfreq
from tests.helpers import build_tiny_bindings, evaluate_run, generate_click_log

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_export", "no_xla")]


def build_test_requests(log, events):
    """Returns the test rows of `log`, and the history of each one's user in `events`."""
    rows = log[log["time"] >= log["time"].quantile(0.9, interpolation="higher")]
    histories = [
        events["item"][(events["user"] == row.user) & (events["time"] < row.time)].tolist()
        for row in rows.itertuples()
    ]
    return rows, histories


def test_click_scores_equal_those_of_the_signature(tmp_path, capsys):
    log = generate_click_log()
    log["label"] = (np.random.default_rng(0).random(len(log)) < 0.5).astype(int)
    bindings = build_tiny_bindings("sumpooling", "Click.counters = 'live'", epochs=1)
    scores = tfreq.fit(log, "click", tmp_path, bindings=bindings)["test"]
    rows, histories = build_test_requests(log, log[log["label"] == 1])
    probabilities = tfreq.load(tmp_path).rank(histories, rows[["item"]].to_numpy().tolist())[:, 0]
    expected_auc = roc_auc_score(rows["label"], probabilities)
    expected_logloss = log_loss(rows["label"], probabilities)
    assert scores["serving_default_AUC"] == pytest.approx(expected_auc, abs=1e-4)
    assert scores["serving_default_logloss"] == pytest.approx(expected_logloss, abs=1e-6)
    assert scores["logloss"] != pytest.approx(expected_logloss, abs=1e-6)
    assert f"logloss {expected_logloss:.4f}  for serving_default" in capsys.readouterr().out


def test_next_item_scores_equal_those_of_the_signature(tmp_path):
    log = generate_click_log()
    bindings = build_tiny_bindings("sasrec", epochs=1)
    scores = tfreq.fit(log, "next_item", tmp_path, bindings=bindings, quiet=True)["test"]
    rows, histories = build_test_requests(log, log)
    items, _ = tfreq.load(tmp_path).recommend(histories)
    hits = items == rows[["item"]].to_numpy()
    expected = (hits / np.log2(np.arange(2, 12))).sum(axis=1).mean()
    assert scores["serving_default_NDCG@10"] == pytest.approx(expected, abs=1e-6)
    assert scores["NDCG@10"] != pytest.approx(expected, abs=1e-6)
    assert evaluate_run(tmp_path, log, quiet=True) == pytest.approx(scores, abs=1e-6)
