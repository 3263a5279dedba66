"""A run that predicts the value of the purchases within a horizon, in every runtime."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tfreq
from tests.helpers import build_tiny_bindings, limit_signatures, read_metrics, write_csv
from tests.serving.runtimes import SessionModel, run_onnx
from tests.tasks.shop_logs import DAY_SECONDS, PURCHASE, generate_shop_log, get_price
from tfreq.tasks.next_item import training_windows

pytestmark = pytest.mark.slow

LOG = generate_shop_log(user_count=300)
NOW = float(LOG["time"].max() + 3 * DAY_SECONDS)
SESSION_TIMES = NOW + np.array([-240, -180, -120, -60])


@pytest.fixture(scope="module")
def run(tmp_path_factory, no_xla):
    directory = tmp_path_factory.mktemp("purchases")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(training_windows, "MIN_WINDOW_TARGETS", 100)
        monkeypatch.setattr(training_windows, "MAX_TARGET_COUNT", 200)
        tfreq.fit(
            write_csv(LOG, directory / "log.csv"),
            "next_item",
            directory / "run",
            target=PURCHASE,
            horizon="2d",
            value="price",
            bindings=build_tiny_bindings("hytifrec", "Run.refit = True", epochs=1),
            export=False,
            quiet=True,
        )
    return directory / "run"


@pytest.fixture(scope="module")
def model(run):
    return tfreq.load(run)


def test_model_beats_every_baseline(run):
    scores = read_metrics(run)["baselines"]["all"]["scores"]
    ndcg_by_name = {name: metrics["NDCG@5"] for name, metrics in scores.items()}
    assert ndcg_by_name.pop("model") > max(ndcg_by_name.values())


def test_score_is_the_purchase_probability_times_the_price(model):
    rng = np.random.default_rng(0)
    sessions = np.char.add(
        "i", rng.permuted(np.tile(np.arange(40), (100, 1)), axis=1)[:, :4].astype(str)
    )
    events = np.where(np.eye(4)[rng.integers(4, size=100)], "cart", "view")
    histories = [rows for _, rows in LOG.sort_values("time").groupby("user")][:100]
    items, scores = model.recommend(
        [[*rows["item"], *session] for rows, session in zip(histories, sessions, strict=True)],
        k=4,
        times=[[*rows["time"], *SESSION_TIMES] for rows in histories],
        now=NOW,
        event=[[*rows["event"], *types] for rows, types in zip(histories, events, strict=True)],
        allow=sessions.tolist(),
    )
    probabilities = scores / np.vectorize(get_price)(items)
    is_carted = items == sessions[events == "cart"][:, None]
    assert probabilities[is_carted].mean() == pytest.approx(0.5, abs=0.15)
    assert probabilities[~is_carted].mean() < 0.05


def test_all_runtimes_agree(model, run, tmp_path):
    log = LOG[LOG["user"] == 7].sort_values("time")
    request = {
        "history": np.array([log["item"]], object),
        "event": np.array([log["event"]], object),
        "times": np.array([log["time"]], "float64"),
        "now": np.array([NOW]),
    }
    features = {name: request[name] for name in ("event", "times", "now")}
    items, scores = model.recommend(request["history"], k=10, **features)
    with limit_signatures("with_times"):
        model.export(tmp_path / "served")
    model.export(tmp_path / "model.onnx", signature="with_times")
    (version,) = (tmp_path / "served").iterdir()
    predictions = model.predict(LOG.drop(columns="price"), k=10, now=NOW).to_pandas()
    predictions = predictions[predictions["user"] == "7"]
    for outputs in (
        SessionModel(version).run_request("with_times", request),
        run_onnx(tmp_path / "model.onnx", request),
        {"items": np.array([predictions["item"]]), "scores": np.array([predictions["score"]])},
    ):
        assert_array_equal(outputs["items"][:, :10], items)
        assert_allclose(outputs["scores"][:, :10], scores, rtol=1e-3)
