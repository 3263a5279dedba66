"""How labels beside the click are read, and where they are rejected."""

import numpy as np
import pytest

from tests.features.impression_logs import FEATURES, build_dataset, generate_impressions
from tests.tasks.cases import create_click_task, create_next_item_task
from tfreq import TfreqError
from tfreq.data.log import Split


@pytest.fixture(scope="module")
def table():
    return generate_impressions(300)


@pytest.mark.parametrize("column", ["label", "liked"])
@pytest.mark.parametrize("scope", ["request", "candidate", "item", "user", "position"])
def test_label_column_is_rejected_as_feature(table, column, scope):
    with pytest.raises(TfreqError, match=f"{column} is a label"):
        build_dataset(table, [*FEATURES, {"name": "other", "scope": scope, "column": column}])


def test_auxiliary_label_is_parsed_like_click(table):
    text_table = table.assign(liked=np.where(table["liked"], "True", ["", "no", "0"] * 100))
    expected = build_dataset(table).splits[Split.TRAIN].outcomes
    actual = build_dataset(text_table).splits[Split.TRAIN].outcomes
    assert actual.sum(axis=0).tolist() == expected.sum(axis=0).tolist()
    with pytest.raises(TfreqError, match=r"(?s)2.* is not a label"):
        build_dataset(table.assign(liked=2))


def test_auxiliary_label_requires_click_label(table):
    with pytest.raises(TfreqError, match="need a label column"):
        create_click_task(build_dataset(table.drop(columns="label")))


def test_next_item_task_rejects_auxiliary_label(table):
    with pytest.raises(TfreqError, match="are for click models"):
        create_next_item_task(build_dataset(table))
