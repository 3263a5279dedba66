"""The step Evaluator. It finds the blessed model through the candidate, without a resolver."""

from typing import Any

from tfx import v1 as tfx
from tfx.components.evaluator import executor
from tfx.dsl.components.base.executor_spec import BeamExecutorSpec

from tfx_pipeline.model_registry import MODEL_PROPERTY, read_origin
from tfx_pipeline.pusher import Artifacts


class BlessedComparisonExecutor(executor.Executor):
    """Runs TFMA on the candidate, with the blessed model as the baseline if there is one."""

    def Do(
        self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: dict[str, Any]
    ) -> None:
        """Runs TFMA on the newly trained model, against the last blessed model if there is one.

        It writes the metrics and a provisional blessing, which the step BaselineCheck makes final.
        """
        if uri := read_origin(input_dict["model"][0].uri)["blessed"]:
            baseline = tfx.types.standard_artifacts.Model()
            baseline.uri = uri
            input_dict = input_dict | {"baseline_model": [baseline]}
        super().Do(input_dict, output_dict, exec_properties)
        # TFX's entry point would look the ids up among the step's inputs. And it is BaselineCheck's
        # blessing that names a model, because that one is final.
        for name in "baseline_model_id", "current_model_id", MODEL_PROPERTY:
            output_dict["blessing"][0].mlmd_artifact.custom_properties.pop(name, None)


class Evaluator(tfx.components.Evaluator):
    """TFX's Evaluator, with the executor that adds the blessed model."""

    EXECUTOR_SPEC = BeamExecutorSpec(BlessedComparisonExecutor)
