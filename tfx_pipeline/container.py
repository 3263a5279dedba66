"""The entry point of each container of a compiled pipeline. It adapts Kubeflow's input for TFX."""

import argparse
import json
import sys
from collections.abc import Sequence

from tfreq.utils.runtime import import_tensorflow_quietly


def main(argv: Sequence[str]) -> None:
    """Runs one TFX pipeline step in a Kubeflow container, from its command-line arguments `argv`.

    It first adapts the artifact descriptions of open-source Kubeflow to what TFX expects.
    """
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--executor_class_path", required=True)
    parser.add_argument("--json_serialized_invocation_args", required=True)
    parser.add_argument("--json_serialized_inputs_spec_args", required=True)
    arguments, beam_options = parser.parse_known_args(argv)
    invocation = json.loads(arguments.json_serialized_invocation_args)
    inputs_spec = json.loads(arguments.json_serialized_inputs_spec_args)
    # TFX imports a class for each artifact's type. Open-source Kubeflow adds an output that has no
    # such class, and some of its releases leave out the types of the inputs.
    invocation["outputs"].get("artifacts", {}).pop("executor-logs", None)
    for name, channel in invocation["inputs"].get("artifacts", {}).items():
        for artifact in channel["artifacts"]:
            artifact["type"] = inputs_spec["artifacts"][name]["artifactType"]
    arguments.json_serialized_invocation_args = json.dumps(invocation)
    import_tensorflow_quietly()
    from tfx.orchestration.kubeflow.v2.container import kubeflow_v2_run_executor

    kubeflow_v2_run_executor.main((arguments, beam_options))


if __name__ == "__main__":
    main(sys.argv[1:])
