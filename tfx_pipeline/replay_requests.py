"""Loads a SavedModel into a session, as TF Serving does, and replays its warm-up requests.

It then stores the model's predictions for some examples. It is a script that imports nothing of
tfreq, because the export must serve without it.
"""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2


def replay_requests(
    export_directory: str, warm_up_path: str, examples_path: str, predictions_path: str
) -> None:
    """Loads a SavedModel as TF Serving does, replays its warm-up requests, and predicts.

    The outputs for the `tf.Example` records at `examples_path` are written to the `.npz` file
    `predictions_path`. The process exits with an error if a warm-up response is not finite.
    """
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], export_directory)
        signatures = meta_graph.signature_def
        for record in tf.compat.v1.io.tf_record_iterator(warm_up_path):
            request = prediction_log_pb2.PredictionLog.FromString(record).predict_log.request
            signature_name = request.model_spec.signature_name
            inputs = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
            for name, values in _run_signature(session, signatures[signature_name], inputs).items():
                if values.dtype.kind == "f" and not np.isfinite(values).all():
                    sys.exit(f"{signature_name} gives {name} that are not finite")
        examples = list(tf.compat.v1.io.tf_record_iterator(examples_path))
        outputs = _run_signature(session, signatures["serving_examples"], {"examples": examples})
    if "items" in outputs:
        outputs["items"] = outputs["items"].astype(bytes)
    np.savez(predictions_path, **outputs)


def _run_signature(session: Any, signature: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Runs the `SignatureDef` `signature` on `inputs`, and returns all its outputs by name."""
    feeds = {signature.inputs[name].name: values for name, values in inputs.items()}
    fetches = {name: tensor.name for name, tensor in signature.outputs.items()}
    return session.run(fetches, feeds)


if __name__ == "__main__":
    replay_requests(*sys.argv[1:])
