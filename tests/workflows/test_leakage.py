"""On noise every reported score is at chance level, and no training row is ever scored."""

import numpy as np
import pandas as pd
import pytest

import tfreq
from tests.evaluation.cases import HOUR, PURCHASE_CONDITION, generate_shop_log
from tests.helpers import (
    CONFIGS,
    build_tiny_bindings,
    evaluate_run,
    generate_sequential_log,
    read_metrics,
    write_csv,
)
from tfreq import TfreqError

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_export", "no_xla")]


def fit_tiny_model(data, output_directory, model, *bindings, epochs=4):
    """Trains a tiny `model` on `data`, and returns the run's metrics."""
    bindings = build_tiny_bindings(model, "Training.batch_size = 256", *bindings, epochs=epochs)
    return tfreq.fit(data, CONFIGS[model], output_directory, bindings=bindings, quiet=True)


def generate_noise_log(item_count, row_count=6000):
    """Returns a log of independent, uniformly random users, items and labels."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "user": rng.integers(300, size=row_count),
            "item": rng.integers(item_count, size=row_count),
            "time": range(row_count),
            "label": rng.integers(2, size=row_count),
        }
    )


def generate_sorted_basket_log():
    """Returns random baskets whose row order leaks: they are sorted, and have each row twice."""
    log = generate_noise_log(item_count=100).drop(columns="label")
    log["time"] //= 10
    log["user"] = log.groupby("time")["user"].transform("first")
    return pd.concat([log, log]).sort_values(["time", "item"])


def list_reported_scores(metrics, name):
    """Returns the metric `name` of the validation split, the test split and every baseline."""
    scores = [metrics[key][name] for key in ("valid", "test", "popularity")]
    baselines = metrics["baselines"]["all"]["scores"].values()
    return scores + [baseline[name] for baseline in baselines]


def assert_auc_at_chance(metrics):
    """Asserts that every AUC in a run's `metrics` is near 0.5."""
    np.testing.assert_allclose(list_reported_scores(metrics, "AUC"), 0.5, atol=0.06)


@pytest.fixture(scope="module")
def log_without_times():
    return generate_noise_log(item_count=40, row_count=1500).drop(columns="time")


@pytest.fixture(scope="module")
def run_without_times(log_without_times, tmp_path_factory, no_export):
    directory = tmp_path_factory.mktemp("without_times")
    log_path = write_csv(log_without_times, directory / "log.csv")
    fit_tiny_model(log_path, directory / "run", "sumpooling", epochs=1)
    return directory / "run"


def test_row_order_within_baskets_does_not_leak(tmp_path):
    log = generate_sorted_basket_log()
    metrics = fit_tiny_model(log, tmp_path / "baskets", "sasrec", "NextItem.exclude_seen = False")
    assert max(list_reported_scores(metrics, "HR@10")) < 0.15
    # The control: with ties in file order, the same model finds the leak.
    bindings = ["Source.ties = 'file'", "NextItem.memory = False", "NextItem.times = False"]
    metrics = fit_tiny_model(log, tmp_path / "file_order", "sasrec", *bindings)
    assert metrics["test"]["HR@10"] > 0.25


def test_attribute_that_only_clicked_rows_have_does_not_leak(tmp_path):
    log = generate_noise_log(item_count=5000)
    log["brand"] = np.where(log["label"], "x", "")
    assert_auc_at_chance(fit_tiny_model(log, tmp_path, "sumpooling"))


def test_short_lived_items_do_not_reveal_sampled_negatives(tmp_path):
    log = generate_noise_log(item_count=50).drop(columns="label")
    log["item"] += log["time"] // 20
    assert_auc_at_chance(fit_tiny_model(log, tmp_path, "sumpooling"))


def test_live_count_features_exclude_rows_of_the_same_time(tmp_path):
    # Each timestamp has three identical rows, so counting any of them would reveal the label.
    log = generate_noise_log(item_count=20, row_count=12_000)
    log["time"] = log["time"] // 3 * 60
    log[["user", "item", "label"]] = log.groupby("time").transform("first")
    bindings = ["Click.counters = 'live'", "Source.repeats = 'keep'"]
    assert_auc_at_chance(fit_tiny_model(log, tmp_path, "sumpooling", *bindings))


def fit_purchase_model(log, directory):
    """Trains on the purchases in `log`, with a horizon and a value, and returns the metrics.

    The item table marks an item as sold in exactly the seconds of its purchases, so it reveals the
    target to any request that reads the version of the target's time.
    """
    sales = log.loc[log["event"] == "purchase", ["item", "time"]].drop_duplicates()
    first_versions = sales.drop_duplicates("item").assign(time=log["time"].min() - HOUR)
    restocks = pd.concat([first_versions, sales.assign(time=sales["time"] + 1)])
    versions = pd.concat([sales.assign(stock="sold"), restocks.assign(stock="available")])
    table_path = write_csv(versions.rename(columns={"time": "valid_from"}), directory / "items.csv")
    bindings = [
        f"Source.item_table = {str(table_path)!r}",
        "Source.features = [{'name': 'stock', 'scope': 'item'}]",
        f"Source.target = {PURCHASE_CONDITION!r}",
        "Source.value = 'price'",
        "NextItem.horizon = '30h'",
    ]
    return fit_tiny_model(log, directory / "run", "sasrec", *bindings, epochs=1)


def test_purchases_in_noise_are_at_chance_and_no_better_than_by_value(tmp_path):
    log = generate_shop_log(item_count=40)
    metrics = fit_purchase_model(log, tmp_path)
    chance = 10 / 40
    np.testing.assert_allclose(list_reported_scores(metrics, "HR@10"), chance, atol=0.12)
    recalls = [scores["recall@10"] for scores in metrics["lists"]["scores"].values()]
    np.testing.assert_allclose(recalls, chance, atol=0.18)
    verdict = metrics["baselines"]["all"]["verdict"]
    assert verdict["metric"] == "value@10"
    assert verdict["outcome"] != "ahead"
    # One window's realized value is noisy, so the reference is the rate of the whole log.
    sales = log[log["event"] == "purchase"].groupby("item")["price"].sum().nlargest(10).sum()
    horizon_count = np.ptp(log["time"]) / metrics["lists"]["window"]["horizon_seconds"]
    sales_per_request = sales / horizon_count / log["user"].nunique()
    assert metrics["lists"]["calibration"]["expected"] == pytest.approx(sales_per_request, rel=0.4)


def test_training_rows_without_times_are_never_scored(run_without_times, log_without_times):
    expected = read_metrics(run_without_times)["test"]
    assert evaluate_run(run_without_times) == pytest.approx(expected, abs=1e-5)
    reverse_positions = log_without_times.groupby("user").cumcount(ascending=False)
    with pytest.raises(TfreqError, match="rows that the model has trained on are not scored"):
        evaluate_run(run_without_times, log_without_times[reverse_positions >= 2])


def test_unlabeled_impressions_are_accepted_only_as_candidates(
    run_without_times, log_without_times, tmp_path
):
    model = tfreq.load(run_without_times)
    impressions_path = write_csv(log_without_times.drop(columns="label"), tmp_path / "log.csv")
    with pytest.raises(TfreqError, match=r"no label column.*`candidates`"):
        model.predict(impressions_path)
    table = model.predict(log_without_times, candidates=impressions_path)
    assert len(table) == len(log_without_times)


@pytest.mark.parametrize("model", ["sasrec", "sumpooling"])
@pytest.mark.parametrize(
    ("unique_column", "message"),
    [
        ("item", "No item of the training rows occurs twice"),
        ("user", "No training sample has an earlier event"),
    ],
)
def test_log_with_nothing_to_learn_is_rejected(model, unique_column, message, tmp_path):
    log = generate_sequential_log()
    log[unique_column] = range(len(log))
    with pytest.raises(TfreqError, match=message):
        fit_tiny_model(log, tmp_path, model)
