"""A stand-in for Kubeflow Pipelines, after the source of its driver and its launcher."""

import graphlib
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

from absl import logging


def run_spec(spec, run_id):
    """Runs the containers' commands in order, and returns each task's output artifacts."""
    tasks = spec["root"]["dag"]["tasks"]
    outputs = {}
    dependencies = {name: task.get("dependentTasks", []) for name, task in tasks.items()}
    for name in graphlib.TopologicalSorter(dependencies).static_order():
        component = spec["components"][tasks[name]["componentRef"]["name"]]
        container = spec["deploymentSpec"]["executors"][component["executorLabel"]]["container"]
        directory = Path(spec["defaultPipelineRoot"], run_id, name)
        invocation = {
            "inputs": _build_inputs(tasks[name]["inputs"], outputs),
            "outputs": _build_outputs(component.get("outputDefinitions", {}), directory),
        }
        argv = *container["command"], *container["args"]
        run_command([x.replace("{{$}}", json.dumps(invocation)) for x in argv])
        outputs[name] = json.loads((directory / "output.json").read_text()).get("artifacts")
    return outputs


def run_command(argv):
    """Runs a container's command in this process, which has imported TensorFlow already."""
    assert argv[:2] == ["python", "-m"]
    with mock.patch.object(sys, "argv", argv[2:]), mock.patch.object(logging, "set_verbosity"):
        runpy.run_module(argv[2], run_name="__main__")


def _build_inputs(declared, outputs):
    """Builds a task's inputs. An artifact has its URI and metadata, but no name and no type."""
    sources = {k: x["taskOutputArtifact"] for k, x in declared.get("artifacts", {}).items()}
    values = {k: x["runtimeValue"]["constant"] for k, x in declared.get("parameters", {}).items()}
    artifacts = {k: outputs[x["producerTask"]][x["outputArtifactKey"]] for k, x in sources.items()}
    return {"artifacts": artifacts, "parameterValues": values}


def _build_outputs(declared, directory):
    """Builds a task's outputs in `directory`, with the extra one that Kubeflow adds."""
    types = {name: x["artifactType"] for name, x in declared.get("artifacts", {}).items()}
    types["executor-logs"] = {"schemaTitle": "system.Artifact"}
    artifacts = {
        k: {"artifacts": [{"uri": str(directory / k), "type": x}]} for k, x in types.items()
    }
    return {"artifacts": artifacts, "outputFile": str(directory / "output.json")}
