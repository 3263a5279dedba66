"""Builds new models, and copies of trained models with other table sizes or another dtype."""

from collections.abc import Callable, Mapping
from typing import Any

from tfreq.data.examples.schema import Schema
from tfreq.data.inputs import SIZE_ARGUMENTS
from tfreq.errors import BadSettingsError, TfreqError
from tfreq.models import SequenceModel
from tfreq.models.construction import clone_as_float32, clone_untrained, construct_model
from tfreq.tasks.task import Task
from tfreq.tensors.large_tables import (
    get_device_copies,
    initialize_large_tables_in_graph,
    read_chunks,
    write_chunks,
)

# The constructor arguments in which a warm start may differ from its parent.
CHANGEABLE_ARGUMENTS = frozenset({*SIZE_ARGUMENTS, "dtype", "name", "dropout"})


def build_model(
    create: Callable[..., SequenceModel], seed: int, mixed_precision: bool
) -> SequenceModel:
    """Builds a model with all of its weights.

    Args:
        create: The model's constructor, with all arguments bound but `dtype` and `name`.
        seed: Of the initial weights and of dropout.
        mixed_precision: Whether the model computes in bfloat16.

    Raises:
        BadSettingsError: If the constructor or a trial call rejects the arguments.
    """
    policy = "mixed_bfloat16" if mixed_precision else "float32"
    try:
        with initialize_large_tables_in_graph():
            return construct_model(create, seed, policy)
    except (ValueError, TypeError) as error:
        raise BadSettingsError(f"The model cannot be built: {str(error).splitlines()[0]}") from None


def copy_weights(source: SequenceModel, target: SequenceModel) -> None:
    """Copies all weights of `source` to `target`, whose embedding tables may have more rows.

    Those additional rows keep their values.

    Raises:
        TfreqError: If the models differ in more than `CHANGEABLE_ARGUMENTS`: the sizes that the
            data determines, dtype, name and dropout.
    """
    if differences := _describe_differences(source, target):
        raise TfreqError(
            f"A warm start needs the same model settings, but {'; '.join(differences)}. To reuse "
            "the earlier run's settings, pass its config.gin as --config."
        )
    for source_weight, target_weight in zip(source.weights, target.weights, strict=True):
        write_chunks(
            get_device_copies(target_weight), read_chunks(get_device_copies(source_weight)[0])
        )


def _describe_differences(source: SequenceModel, target: SequenceModel) -> list[str]:
    """Returns a phrase for each difference that prevents copying weights between two models.

    It compares the classes and the constructor arguments that both models have, except
    `CHANGEABLE_ARGUMENTS` (data-dependent sizes, dtype, name and dropout). If those are equal, it
    compares the weight shapes, apart from the row counts of embedding tables.
    """
    source_config = source.get_config() | {"model": type(source).__name__}
    target_config = target.get_config() | {"model": type(target).__name__}
    keys = (source_config.keys() & target_config.keys()) - CHANGEABLE_ARGUMENTS
    differences = [
        f"{key} was {source_config[key]} and is {target_config[key]}"
        for key in sorted(keys)
        if source_config[key] != target_config[key]
    ]
    if not differences and _get_fixed_shapes(source) != _get_fixed_shapes(target):
        return ["the two models' weights have different shapes"]
    return differences


def _get_fixed_shapes(model: SequenceModel) -> list[tuple[int, ...]]:
    """Returns the shape of each weight, without the row count if it is an embedding table.

    A warm start may add rows to those tables, but must keep all other dimensions.
    """
    return [
        tuple(weight.shape[1:] if model.is_embedding_table(weight) else weight.shape)
        for weight in model.weights
    ]


def resize_model_for_schema(
    model: SequenceModel, task_class: type[Task], schema: Schema
) -> SequenceModel:
    """Returns a copy of `model` whose embedding tables fit the vocabularies of `schema`.

    Returns `model` itself if its item attribute tables already have the sizes in `schema`. No other
    table is compared.
    """
    if model.items.sizes[1:] == schema.get_field_sizes("item"):
        return model
    return resize_model(model, schema, task_class.get_size_arguments(schema))


def resize_model(model: SequenceModel, schema: Schema, sizes: Mapping[str, Any]) -> SequenceModel:
    """Returns a copy of `model` with larger embedding tables that keep the trained rows.

    The copy takes its precomputed item content vectors from `schema`.

    Args:
        model: A trained model.
        schema: Extends the schema that `model` was trained with.
        sizes: The constructor arguments that give the new table sizes.
    """
    with initialize_large_tables_in_graph():
        resized_model = clone_untrained(model, **sizes)
    copy_weights(model, resized_model)
    resized_model.items.set_content(schema.get_content_tables())
    return resized_model


def convert_model_for_export(model: SequenceModel, is_distributed: bool) -> SequenceModel:
    """Returns `model` in float32 on one device. It is copied if `is_distributed` or in bfloat16."""
    if not is_distributed and model.compute_dtype == "float32":
        return model
    with initialize_large_tables_in_graph():
        return clone_as_float32(model)
