"""`run.json` lists the ranking features that a model reads, and loading checks them."""

import json
import re
import shutil

import pytest

from tests.helpers import ROOT
from tfreq import TfreqError
from tfreq.artifacts.run_directory import RunDirectory


@pytest.fixture(scope="module")
def format_5_directory(tmp_path_factory):
    """A directory with the stored runs of format 5."""
    directory = tmp_path_factory.mktemp("format_5")
    shutil.unpack_archive(ROOT / "tests/runs/format_5/runs.zip", directory)
    return directory


@pytest.mark.parametrize(
    ("run_name", "expected_name"),
    [
        ("next_item", "covisitation_long"),
        ("click_live", "recent.user_item.click.log_odds.half_life_15_minutes"),
    ],
)
def test_saved_run_lists_features_and_rejects_a_changed_list(
    run_name, expected_name, format_5_directory
):
    run_directory = RunDirectory(format_5_directory / run_name)
    run_directory.save_model(run_directory.load_model())
    manifest_path = format_5_directory / run_name / "run.json"
    manifest = json.loads(manifest_path.read_text())
    column = manifest["ranking_features"].index(expected_name)
    assert run_directory.load_model().has_counts

    manifest["ranking_features"][column] = "removed_feature"
    manifest_path.write_text(json.dumps(manifest))
    message = f"'removed_feature' in column {column}, .* computes '{re.escape(expected_name)}'"
    with pytest.raises(TfreqError, match=message):
        run_directory.load_model()
