"""Runs a request in each runtime of an export. The outputs are NumPy arrays, by name."""

import os
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2, saved_model_pb2

TENSORFLOW_DIRECTORY = Path(tf.__file__).parent
C_LIBRARIES = ("libtensorflow_cc.so.2", "libtensorflow_framework.so.2")

decode_strings = np.frompyfunc(bytes.decode, 1, 1)


class SessionModel:
    """One version of a SavedModel in a session, as TF Serving holds it.

    It loads in a fraction of the time of `tf.saved_model.load`.
    """

    def __init__(self, directory):
        config = config_pb2.ConfigProto()
        # Optimizing a graph takes far longer than the few requests that it gets here.
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        self.version = int(Path(directory).name)
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        self._callables = {}
        with self._session.graph.as_default():
            meta_graph = tf.compat.v1.saved_model.load(self._session, ["serve"], str(directory))
        self.signatures = dict(meta_graph.signature_def)

    def run_tensors(self, signature, tensors):
        """Runs `signature` on arrays that are neither converted nor checked, as a server does."""
        inputs = self.signatures[signature].inputs
        outputs = self.signatures[signature].outputs
        if signature not in self._callables:
            # `Session.run` would convert dtypes and check ranks in Python.
            options = config_pb2.CallableOptions(
                feed=[inputs[name].name for name in sorted(inputs)],
                fetch=[outputs[name].name for name in sorted(outputs)],
            )
            self._callables[signature] = self._session._make_callable_from_options(options)
        values = self._callables[signature](*(tensors[name] for name in sorted(inputs)))
        return dict(zip(sorted(outputs), values, strict=True))

    def run_request(self, signature, request):
        """Runs `signature` on the inputs of `request` that it takes, converted to their dtypes."""
        tensors = {
            name: np.array(request[name], tf.as_dtype(tensor.dtype).as_numpy_dtype)
            for name, tensor in self.signatures[signature].inputs.items()
        }
        return _decode_items(self.run_tensors(signature, tensors))


def compile_c_program(directory):
    """Compiles `run_saved_model.c` for TensorFlow's C API, and returns the program's path.

    The libraries are preloaded when it runs, because linking against them takes 20 seconds.
    """
    program = Path(directory, "run_saved_model")
    command = ["cc", Path(__file__).with_name("run_saved_model.c"), "-o", program]
    command += [f"-I{TENSORFLOW_DIRECTORY}/include", "-Wl,--unresolved-symbols=ignore-all"]
    subprocess.run([*command, "-Wl,--export-dynamic"], check=True)
    return program


def run_c_api(program, export, request, signature="serving_default"):
    """Runs `request` on the SavedModel `export` in the C `program`, which has no Python."""
    saved = saved_model_pb2.SavedModel.FromString(Path(export, "saved_model.pb").read_bytes())
    definition = saved.meta_graphs[0].signature_def[signature]
    lines = []
    for name, tensor in definition.inputs.items():
        shape = request[name].shape
        lines.append(" ".join(map(str, [tensor.name, tensor.dtype, len(shape), *shape])))
        lines += map(str, request[name].ravel())
    outputs = dict(definition.outputs)
    command = [program, export, *(tensor.name for tensor in outputs.values())]
    libraries = ":".join(str(TENSORFLOW_DIRECTORY / name) for name in C_LIBRARIES)
    result = subprocess.run(
        command,
        input="\n".join(lines) + "\n",
        env=os.environ | {"LD_PRELOAD": libraries},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    arrays = np.array(result.stdout.splitlines(), object)
    arrays = arrays.reshape(len(outputs), len(request["history"]), -1)
    return {
        name: array if name == "items" else array.astype(float)
        for name, array in zip(outputs, arrays, strict=True)
    }


def run_saved_model(loaded, request, signature="serving_default"):
    """Runs `request` on a SavedModel that `tf.saved_model.load` has returned."""
    function = loaded.signatures[signature]
    specs = function.structured_input_signature[1]
    tensors = {name: tf.constant(request[name], spec.dtype) for name, spec in specs.items()}
    return _decode_items({name: tensor.numpy() for name, tensor in function(**tensors).items()})


def run_onnx(path, request):
    """Runs `request` on the ONNX file at `path`."""
    return run_onnx_session(onnxruntime.InferenceSession(path), request)


def run_onnx_session(session, request):
    """Runs an onnxruntime `session` on the required and optional inputs that `request` has."""
    names = {spec.name for spec in session.get_inputs()}
    names |= {spec.name for spec in session.get_overridable_initializers()} & request.keys()
    values = session.run(None, {name: request[name] for name in names})
    return dict(zip((spec.name for spec in session.get_outputs()), values, strict=True))


def _decode_items(outputs):
    """Returns `outputs` with the ids in `items` as Python strings."""
    return {
        name: decode_strings(array) if name == "items" else array for name, array in outputs.items()
    }
