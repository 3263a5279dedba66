"""What households spend on their top 10 in the last 28 days of The Complete Journey's transactions.

The model trains on the rows before those days. The baseline ranks by each household's past spend.
"""

import tempfile
import time
from pathlib import Path

import pandas as pd

import tfreq
from benchmarks.recording import Recorder, average_values, create_parser

CUTOFF = 10
TEST_PERIOD = pd.Timedelta(days=28)
COLUMNS = {"household_id": "user", "product_id": "item", "transaction_timestamp": "time"}
VALUE = "sales_value"


def sum_spend(recommendations: pd.DataFrame, rows: pd.DataFrame) -> float:
    """Returns the value of the `rows` whose user and item are among the `recommendations`."""
    return float(rows.merge(recommendations[["user", "item"]])[VALUE].sum())


def measure_run(
    earlier_rows: pd.DataFrame, later_rows: pd.DataFrame, horizon: str | None, seed: int
) -> dict[str, float]:
    """Trains on `earlier_rows`, and returns the expected and the actual spend on the top items."""
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.process_time()
        tfreq.fit(earlier_rows, "next_item", directory, value=VALUE, horizon=horizon, seed=seed)
        cpu_seconds = time.process_time() - start_time
        table = tfreq.load(directory).predict(earlier_rows, CUTOFF)
    assert table is not None
    recommendations = table.to_pandas()
    scores = {
        "tfreq_spend": sum_spend(recommendations, later_rows),
        "expected_spend": float(recommendations["score"].sum()),
        "cpu_seconds": cpu_seconds,
    }
    print(f"Seed {seed}: {scores}", flush=True)
    return scores


def main() -> None:
    """Records `spend`."""
    parser = create_parser(__doc__)
    parser.add_argument("transactions", type=Path, help="a Parquet file")
    parser.add_argument("--horizon")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    recorder = Recorder(arguments.save)
    rows = pd.read_parquet(arguments.transactions, columns=[*COLUMNS, VALUE])
    rows = rows.rename(columns=COLUMNS).astype({"user": str, "item": str})
    is_earlier = rows["time"] <= rows["time"].max() - TEST_PERIOD
    earlier_rows = rows[is_earlier]
    later_rows = rows[~is_earlier]
    past_spend = earlier_rows.groupby(["user", "item"], as_index=False)[VALUE].sum()
    top_items = past_spend.sort_values(VALUE, ascending=False).groupby("user").head(CUTOFF)
    baseline_spend = sum_spend(top_items, later_rows)
    seed_scores = [
        measure_run(earlier_rows, later_rows, arguments.horizon, seed) for seed in arguments.seeds
    ]
    values = average_values(seed_scores)
    values |= {
        "min_spend": min(scores["tfreq_spend"] for scores in seed_scores),
        "max_spend": max(scores["tfreq_spend"] for scores in seed_scores),
        "baseline_spend": baseline_spend,
        "gain_over_baseline": values["tfreq_spend"] / baseline_spend - 1,
    }
    recorder.record("spend", {"log": "grocery", "horizon": arguments.horizon or "none"}, values)


if __name__ == "__main__":
    main()
