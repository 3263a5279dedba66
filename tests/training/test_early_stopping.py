"""Which metric is monitored, and when training counts as stalled."""

import pytest

from tfreq import TfreqError
from tfreq.training.early_stopping import count_epochs_without_gain, get_monitored_score


@pytest.mark.parametrize(
    ("scores", "min_gain", "expected"),
    [
        ([], 0, 0),
        ([0.1, 0.3, 0.2, 0.3], 0, 2),
        ([0.100, 0.104, 0.108], 0.1, 2),
        ([0.100, 0.104, 0.108, 0.112], 0.1, 0),
    ],
)
def test_epochs_count_until_total_gain_exceeds_min_gain(scores, min_gain, expected):
    assert count_epochs_without_gain(scores, min_gain) == expected


def test_first_defined_monitor_is_used():
    assert get_monitored_score({"GAUC": None, "AUC": 0.7}, ["GAUC", "AUC"]) == 0.7
    assert get_monitored_score({"GAUC": 0.0, "AUC": 0.7}, ["GAUC", "AUC"]) == 0.0
    with pytest.raises(TfreqError, match="validation AUC is undefined"):
        get_monitored_score({"GAUC": None, "AUC": None}, ["GAUC", "AUC"])
