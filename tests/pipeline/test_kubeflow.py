import json

import pytest
import yaml
from google.protobuf import json_format
from kfp.pipeline_spec import pipeline_spec_pb2

from tests.helpers import (
    add_label_and_position,
    generate_click_log,
    generate_feature_log,
    limit_signatures,
    read_metrics,
    write_csv,
)
from tests.pipeline.orchestrator import run_spec
from tfreq import TfreqError
from tfx_pipeline.summary import OVERALL_SLICE, read_tfma_metrics

CLOUD_OPTIONS = "--image", "tfreq:1", "--root", "gs://bucket/shop", "--data", "gs://bucket/data"


@pytest.mark.parametrize("name", ["spec.yaml", "spec.json"])
def test_compiled_spec_is_valid_for_kubeflow_and_vertex(name, pipeline, tmp_path):
    path = tmp_path / name
    runner = "--runner=DataflowRunner"
    output = pipeline(
        None, "--compile", str(path), *CLOUD_OPTIONS, f"--beam={runner}", "--memory", "30"
    )
    assert output == f"Compiled to {path}\n"
    assert str(tmp_path) not in path.read_text()
    content = (json.loads if name == "spec.json" else yaml.safe_load)(path.read_text())
    # Both refuse a field that they do not know.
    spec = json_format.ParseDict(content, pipeline_spec_pb2.PipelineSpec())
    deployment = pipeline_spec_pb2.PipelineDeploymentConfig()
    json_format.ParseDict(content["deploymentSpec"], deployment)
    assert spec.schema_version == "2.1.0"
    assert spec.default_pipeline_root == "gs://bucket/shop/artifacts"
    for executor in deployment.executors.values():
        assert executor.WhichOneof("spec") == "container"
        assert executor.container.image == "tfreq:1"
        limits = executor.container.resources
        assert (limits.cpu_limit, limits.resource_memory_limit) == (4, "30G")
    for task in spec.root.dag.tasks.values():
        assert not task.trigger_policy.condition
        assert not task.caching_options.enable_cache
    assert "StopOnAnomalies" in spec.root.dag.tasks["Trainer"].dependent_tasks
    for step in "ExampleGen", "StatisticsGen", "HeldOut", "Evaluator":
        argv = deployment.executors[f"{step}_executor"].container.args
        assert [x for x in argv if x.startswith("--runner")] == [runner]


def test_compile_rejects_local_root_and_lists_local_paths(pipeline, tmp_path):
    options = "--compile", str(tmp_path / "spec.yaml"), "--image", "tfreq:1"
    with pytest.raises(TfreqError, match="--root must be gs://"):
        pipeline(generate_click_log(), *options)
    with pytest.raises(TfreqError, match="above 0"):
        pipeline(None, *options, *CLOUD_OPTIONS, "--cpus", "0")
    output = pipeline(None, *options, "--root", "gs://bucket/shop")
    assert f"The containers must have these paths: {tmp_path}/data" in output


def test_containers_push_a_model_and_warm_start_from_it(pipeline, tmp_path, capsys):
    """The log has impressions and live counters, which the gate must send as the run has them."""
    log, features = add_label_and_position(*generate_feature_log(labelled=True))
    bindings = [f"Source.features = {features!r}", "Click.counters = 'live'"]
    path = tmp_path / "spec.json"
    early = log["time"] < log["time"].quantile(0.7)

    def run_containers(span, run_id, *options):
        write_csv(span, tmp_path / f"data/{run_id}.csv")
        pipeline(None, "--compile", str(path), *CLOUD_OPTIONS, *options, bindings=bindings)
        spec = json.loads(path.read_text().replace("gs://bucket", str(tmp_path)))
        with limit_signatures("serving_default", "serving_examples"):
            outputs = run_spec(spec, run_id)
        candidate = outputs["Trainer"]["model"]["artifacts"][0]["uri"]
        tfma_metrics = read_tfma_metrics(outputs["Evaluator"]["evaluation"]["artifacts"][0]["uri"])
        for name in "AUC", "GAUC":
            expected = read_metrics(f"{candidate}/run")["test"][name]
            assert tfma_metrics[OVERALL_SLICE, False][name] == pytest.approx(expected, abs=1e-3)
        return candidate, tfma_metrics

    on_spark = "--spark", "local[2]", "--partitions", "2"
    first, _ = run_containers(
        log[early], "first", *on_spark, "--floor", "AUC=0", "--floor", "GAUC=0"
    )
    assert "into 2 partitions" in capsys.readouterr().out
    assert (tmp_path / "shop/serving/1/saved_model.pb").exists()
    _, tfma_metrics = run_containers(log[~early], "second", "--floor", "AUC=1")
    assert "Warm start from the blessed model" in capsys.readouterr().out
    assert (OVERALL_SLICE, True) in tfma_metrics
    assert [x.name for x in (tmp_path / "shop/serving").iterdir()] == ["1"]
    assert json.loads((tmp_path / "shop/blessed.json").read_text()) == [first]
