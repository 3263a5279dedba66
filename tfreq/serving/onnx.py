"""Exports one signature as an ONNX file, through tf2onnx."""

import contextlib
import dataclasses
import importlib.util
import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

from tfreq.data.inputs import Input
from tfreq.errors import TfreqError
from tfreq.models import SequenceModel
from tfreq.serving import saved_model
from tfreq.serving.onnx_size import check_signature_size
from tfreq.serving.signature import DEFAULT_SIGNATURE, Servable, Signature, merge_inputs
from tfreq.tensors.constant_tables import CONSTANT_TABLE_NAME
from tfreq.utils import storage

OPSET = 18


def check_prerequisites(path: str) -> None:
    """Raises an error if an ONNX export to `path` cannot start.

    That is so if the ONNX packages are not installed, or if `path` already exists.
    """
    if not all(map(importlib.util.find_spec, ("tf2onnx", "onnxruntime"))):
        raise TfreqError(
            "ONNX export needs the onnx extra: pip install '.[onnx]' in tfreq's directory."
        )
    if storage.exists(path):
        raise TfreqError(f"{path} already exists. Choose another name.")


def export(servable: Servable, path: str, signature: str = DEFAULT_SIGNATURE) -> str:
    """Writes one serving signature of `servable` to the ONNX file `path`, and returns `path`.

    `servable` must have been built with `for_onnx=True`. Raises `TfreqError` if `signature` does
    not exist, if the file would exceed 2 GB, or if it cannot be converted or loaded.
    """
    selected = _select_signature(servable, signature)
    check_signature_size(servable, selected)
    # tf2onnx copies its whole graph many times, and runs out of memory at a million items. So the
    # large tables pass through it as inputs and placeholders, and get their contents afterward.
    large_variables = [
        variable
        for variable in servable.variables
        if SequenceModel.is_embedding_table(variable) or variable.name == CONSTANT_TABLE_NAME
    ]
    variable_inputs = {
        f"table__{index}": variable for index, variable in enumerate(large_variables)
    }
    selected = dataclasses.replace(selected, variable_inputs=variable_inputs)
    with tempfile.TemporaryDirectory() as scratch, storage.stage_file(path) as local_path:
        saved_model.write(servable, {DEFAULT_SIGNATURE: selected}, Path(scratch))
        with _translate_tf2onnx_errors():
            model = _convert_saved_model(scratch)
        _embed_variables(model.graph, variable_inputs)
        table_entries: dict[int, tuple[pa.Array, np.ndarray]] = {}
        for stage in servable.stage_vocabularies:
            table_entries |= stage.placeholder_entries
        _fill_lookup_tables(model.graph, table_entries)
        _add_input_defaults(model.graph, merge_inputs(*selected.optional_groups))
        local_path.write_bytes(model.SerializeToString())
        del model  # It holds the tables, and the check loads them again.
        _check_loadable(local_path)
    return path


def _select_signature(servable: Servable, name: str) -> Signature:
    """Returns the serving signature `name` to export to ONNX, or raises `TfreqError` if unknown.

    A base signature, such as `recommend`, is extended by all optional inputs, such as `times`,
    because a caller of an ONNX file can omit them. Any other signature, such as
    `recommend_with_times`, keeps its inputs. `serving_examples` is not available.
    """
    signatures = servable.build_signatures()
    del signatures["serving_examples"]  # ONNX cannot parse `tf.Example`s.
    if name not in signatures:
        raise TfreqError(
            f"There is no signature {name!r} for ONNX. Choose one of: {', '.join(signatures)}."
        )
    signature = signatures[name]
    if name not in servable.signature_functions:
        return signature
    inputs = merge_inputs(signature.inputs, servable.optional_inputs)
    return dataclasses.replace(signature, inputs=inputs, optional_groups=servable.optional_groups)


@contextlib.contextmanager
def _translate_tf2onnx_errors() -> Iterator[None]:
    """Context manager that re-raises any exception of a tf2onnx conversion as `TfreqError`.

    It also mutes tf2onnx's logger, which reports errors that the conversion recovers from.
    """
    logger = logging.getLogger("tf2onnx")
    original_level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    except Exception as error:  # tf2onnx's errors have no common base class.
        raise TfreqError(f"tf2onnx failed: {error!r}") from error
    finally:
        logger.setLevel(original_level)


def _convert_saved_model(directory: str) -> Any:
    """Converts the SavedModel in `directory` into an optimized ONNX `ModelProto`.

    A SavedModel is the only source from which tf2onnx converts lookup tables.
    """
    from tf2onnx import optimizer, tf_loader, tfonnx

    graph_def, input_names, output_names, tables, tensor_names = tf_loader.from_saved_model(
        directory, None, None, return_initialized_tables=True, return_tensors_to_rename=True
    )
    with tf.device("/cpu:0"), tf.Graph().as_default() as tf_graph:
        tf.import_graph_def(graph_def, name="")
        graph = tfonnx.process_tf_graph(
            tf_graph,
            opset=OPSET,
            input_names=input_names,
            output_names=output_names,
            initialized_tables=tables,
            tensors_to_rename=tensor_names,
        )
        # To catch errors, it would copy the graph for each optimization, which takes far longer.
        return optimizer.optimize_graph(graph, catch_errors=False).make_model("tfreq")


def _embed_variables(graph: Any, variables: Mapping[str, keras.Variable]) -> None:
    """Replaces the inputs of the ONNX `graph` named in `variables` by constants, in place.

    Each becomes an initializer with its variable's value. An input that no node reads is only
    removed.
    """
    import onnx

    _remove_loop_carried_tables(graph, set(variables))
    used_names = set(_iterate_node_inputs(graph))
    for graph_input in [value for value in graph.input if value.name in variables]:
        graph.input.remove(graph_input)
        if graph_input.name in used_names:
            values = variables[graph_input.name].value.numpy()
            graph.initializer.append(onnx.numpy_helper.from_array(values, graph_input.name))


def _fill_lookup_tables(graph: Any, entries: Mapping[int, tuple[pa.Array, np.ndarray]]) -> None:
    """Writes the real vocabularies into the string lookup nodes of the ONNX `graph`, in place.

    Each node was converted with a placeholder whose only key is a table number. `entries` maps that
    number to the vocabulary's strings and their ids.
    """
    for node in graph.node:
        if node.op_type == "CategoryMapper":
            attributes = {attribute.name: attribute for attribute in node.attribute}
            keys, ids = entries[int(max(attributes["cats_strings"].strings))]
            attributes["cats_strings"].strings[:] = keys.cast(pa.binary()).to_pylist()
            attributes["cats_int64s"].ints[:] = ids.tolist()


def _add_input_defaults(graph: Any, optional_inputs: Iterable[Input]) -> None:
    """Makes `optional_inputs` optional in the ONNX `graph`, with an empty tensor as default.

    In ONNX, an initializer with an input's name is that input's default.
    """
    import onnx

    for spec in optional_inputs:
        no_rows = np.empty([0] * spec.rank, tf.as_dtype(spec.dtype).as_numpy_dtype)
        graph.initializer.append(onnx.numpy_helper.from_array(no_rows, spec.name))


def _remove_loop_carried_tables(graph: Any, table_names: set[str]) -> None:
    """Makes all loops of the ONNX `graph` read the tensors `table_names` from the outer scope.

    These are large constant tensors, such as embedding tables. tf2onnx passes a table from each
    iteration to the next, and onnxruntime would copy it each time.
    """
    for loop in (node for node in graph.node if node.op_type == "Loop"):
        table_indices = [index for index, name in enumerate(loop.input) if name in table_names]
        for index in reversed(table_indices):
            _remove_loop_variable(loop, index)
        _remove_loop_carried_tables(loop.attribute[0].g, table_names)


def _remove_loop_variable(loop: Any, index: int) -> None:
    """Removes the loop-carried variable at input `index` from the ONNX `Loop` node `loop`.

    The variable must be constant. The loop's body then reads it from the outer scope.
    """
    # A loop's inputs begin with a trip count and a condition, its body's outputs with a condition.
    body = loop.attribute[0].g
    outer_name = loop.input[index]
    inner_name = body.input[index].name
    carried_name = body.output[index - 1].name
    for node in [node for node in body.node if carried_name in node.output]:
        body.node.remove(node)
    for node in body.node:
        node.input[:] = [outer_name if name == inner_name else name for name in node.input]
    del loop.input[index]
    del loop.output[index - 2]
    del body.input[index]
    del body.output[index - 1]


def _iterate_node_inputs(graph: Any) -> Iterator[str]:
    """Yields the name of every tensor that a node of `graph` or of its subgraphs reads."""
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            yield from _iterate_node_inputs(attribute.g)


def _check_loadable(path: Path) -> None:
    """Raises an error unless onnxruntime loads `path`. tf2onnx ignores unsupported operations."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # Errors only: it warns about each input that has a default.
    try:
        onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no common base class.
        raise TfreqError(f"onnxruntime cannot load the converted model: {error}") from None
