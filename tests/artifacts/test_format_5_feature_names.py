"""A run of format 5 does not list its ranking features, so `migrations` derives their names.

It derives them with the code that also computes today's names, so the check on loading cannot
notice a change. format_5_feature_names.json pins them. If this test fails, do not rewrite that
file: make `migrations.get_stored_feature_names` return the old names.
"""

import json
import shutil
from pathlib import Path

import pytest

from tfreq.artifacts import migrations
from tfreq.artifacts.run_directory import RunDirectory

RUNS_ARCHIVE = Path(__file__).parents[1] / "runs/format_5/runs.zip"
NAMES_FILE = Path(__file__).with_name("format_5_feature_names.json")


@pytest.mark.parametrize("run_name", ["click_live", "click_prepared", "next_item"])
def test_derived_feature_names_are_those_of_format_5(run_name, tmp_path):
    shutil.unpack_archive(RUNS_ARCHIVE, tmp_path)
    manifest = json.loads((tmp_path / run_name / "run.json").read_text())
    assert "ranking_features" not in manifest
    trained = RunDirectory(tmp_path / run_name).load_model()
    names = migrations.get_stored_feature_names(
        migrations.migrate_manifest(manifest), trained.model, trained.schema
    )
    assert names == json.loads(NAMES_FILE.read_text())[run_name]
