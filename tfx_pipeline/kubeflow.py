"""Compiles the pipeline as a spec for Kubeflow Pipelines and Vertex AI."""

import json
import math
from typing import Any

import yaml  # type: ignore[import-untyped]
from tfx.orchestration.kubeflow.v2.kubeflow_v2_dag_runner import (
    KubeflowV2DagRunner,
    KubeflowV2DagRunnerConfig,
)

from tfreq.data.readers.loading import TFDS_PREFIX
from tfreq.errors import TfreqError
from tfreq.utils import storage
from tfreq.utils.console import Console
from tfx_pipeline import container
from tfx_pipeline.pipeline import PipelineOptions, create_pipeline

YAML_SUFFIXES = (".yaml", ".yml")


def write_spec(options: PipelineOptions, path: str, image: str, cpus: int, memory: float) -> None:
    """Compiles the pipeline for Kubeflow or Vertex AI, and writes it to `path` as YAML or JSON.

    Each step runs in `image`, with `cpus` cores and `memory` GB. It raises `TfreqError` unless both
    are positive and finite, and the pipeline's root is a `gs://` path.
    """
    if not options.root.startswith("gs://"):
        raise TfreqError(
            "With --compile, --root must be gs://BUCKET/PATH. The containers share no disk, and "
            "TFX reaches no other object store."
        )
    if not 0 < min(cpus, memory) <= memory < math.inf:
        raise TfreqError("--cpus and --memory must be numbers above 0.")
    pipeline = create_pipeline(options, data_fingerprint=None)
    # Open-source Kubeflow takes only version 2.1, and only the spec without TFX's job around it.
    settings = KubeflowV2DagRunnerConfig(
        default_image=image,
        default_commands=["python", "-m", container.__name__],
        use_pipeline_spec_2_1=True,
    )
    spec = KubeflowV2DagRunner(settings).run(pipeline, write_out=False)["pipelineSpec"]
    spec["defaultPipelineRoot"] = pipeline.pipeline_info.pipeline_root
    for executor in spec["deploymentSpec"]["executors"].values():
        executor["container"]["resources"] = _build_resource_limits(cpus, memory)
    dump: Any = yaml.safe_dump if path.endswith(YAML_SUFFIXES) else json.dumps
    storage.write_bytes(path, dump(spec, indent=2, sort_keys=True))
    Console().log_info(f"Compiled to {path}")
    if paths := _list_local_paths(options):
        Console().log_info(f"The containers must have these paths: {', '.join(paths)}")


def _build_resource_limits(cpus: int, memory: float) -> dict[str, Any]:
    """Builds a container's limits: as numbers for older Kubeflow and as strings for newer."""
    strings = {"resourceCpuLimit": str(cpus), "resourceMemoryLimit": f"{memory:g}G"}
    return {"cpuLimit": cpus, "memoryLimit": memory, **strings}


def _list_local_paths(options: PipelineOptions) -> list[str]:
    """Lists the local input paths that every container must also have."""
    source = options.config.source
    run = options.config.run
    paths = source.path, source.item_table, source.user_table, run.init_from, run.negatives_from
    return [
        path
        for path in (*paths, options.funnel.ranker_path)
        if path and storage.is_local(path) and not path.startswith(TFDS_PREFIX)
    ]
