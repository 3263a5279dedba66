"""The steps CuratedSchema and StopOnAnomalies, which hold a log to a schema."""

import time

from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import anomalies_pb2, schema_pb2, statistics_pb2
from tfx.components.statistics_gen.stats_artifact_utils import load_statistics
from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types import artifact_utils
from tfx.types.standard_artifacts import ExampleAnomalies, ExampleStatistics, Schema

from tfreq.data.log import VALUE
from tfreq.errors import TfreqError
from tfreq.utils import storage
from tfx_pipeline.event_examples import BLANK_FRACTION_COLUMN, FEATURE_PREFIX, TICKS_PER_SECOND

SCHEMA_FILE = "schema.pbtxt"
MAX_BLANK_FRACTION = 0.05
TEN_YEARS_IN_TICKS = 10 * 365 * 86_400 * TICKS_PER_SECOND
ANOMALY_HINTS = {
    BLANK_FRACTION_COLUMN: "Too many rows of one file have no user, item, time, label or weight.",
    "label": "The labels are all the same.",
    "item": "The rows all have the same item.",
    VALUE: "The column of --value is blank for too many users, or has changed.",
    "time": "Some times lie years from those that were expected.",
}


@component
def CuratedSchema(
    inferred: InputArtifact[Schema],
    statistics: InputArtifact[ExampleStatistics],
    schema_path: Parameter[str],
    schema: OutputArtifact[Schema],
) -> None:
    """TFX step that outputs the data validation schema: the file at `schema_path`, if it exists.

    Otherwise it is the `inferred` schema, with constraints that suit an interaction log: new ids
    are allowed, but not constant labels or items, timestamps ten years out of range, or more than
    `MAX_BLANK_FRACTION` of a file's rows with an empty user, item, time, label or weight.
    """
    if storage.exists(schema_path):
        curated = _read_schema(schema_path)
    else:
        curated = _read_schema(storage.join(inferred.uri, SCHEMA_FILE))
        names = artifact_utils.decode_split_names(statistics.split_names)
        splits = [load_statistics(statistics, name).proto().datasets[0] for name in names]
        _adapt_schema_to_log(curated, splits)
    storage.write_bytes(storage.join(schema.uri, SCHEMA_FILE), text_format.MessageToString(curated))


@component
def StopOnAnomalies(
    anomalies: InputArtifact[ExampleAnomalies],
    schema: InputArtifact[Schema],
    schema_path: Parameter[str],
) -> None:
    """TFX step that stops the pipeline with `TfreqError` if data validation found any anomaly.

    Otherwise it saves `schema` at `schema_path` for later logs, unless that file exists.
    """
    messages: dict[str, str] = {}
    for split in artifact_utils.decode_split_names(anomalies.split_names):
        path = storage.join(artifact_utils.get_split_uri([anomalies], split), "SchemaDiff.pb")
        infos = anomalies_pb2.Anomalies.FromString(storage.read_bytes(path)).anomaly_info
        for name, info in sorted(infos.items()):
            reason = f"{ANOMALY_HINTS.get(name, '')} {info.description}".strip()
            messages.setdefault(name, f"  {name}, in {split} events: {reason}")
    if messages:
        if not storage.exists(schema_path):
            advice = f"copy {storage.join(schema.uri, SCHEMA_FILE)} to {schema_path}, and edit it"
        else:
            advice = f"edit {schema_path}, or delete it to have it inferred again"
        lines = ["The data has anomalies, so nothing was trained or pushed:", *messages.values()]
        raise TfreqError(
            "\n".join([*lines, f"If the data is right, or you changed its features, {advice}."])
        )
    if not storage.exists(schema_path):
        storage.write_bytes(schema_path, storage.read_bytes(storage.join(schema.uri, SCHEMA_FILE)))


def _read_schema(path: str) -> schema_pb2.Schema:
    """Parses the TFDV schema in the text proto at `path`. An invalid one raises `TfreqError`."""
    try:
        return text_format.Parse(storage.read_bytes(path), schema_pb2.Schema())
    except text_format.ParseError as error:
        raise TfreqError(f"{path} is not a schema: {error}") from None


def _adapt_schema_to_log(
    schema: schema_pb2.Schema, splits: list[statistics_pb2.DatasetFeatureStatistics]
) -> None:
    """Adapts the constraints of the inferred TFDV `schema` to an interaction log, in place.

    New ids and values are allowed. A feature or a value column must be present at least half as
    often as in the statistics `splits`, labels and items need two distinct values, and at most
    `MAX_BLANK_FRACTION` of a file's rows may have an empty user, item, time, label or weight.
    Timestamps must lie between ten years before the earliest one and ten years after the later of
    the latest one and now.
    """
    del schema.string_domain[:]  # new ids and new values are normal
    for feature in schema.feature:
        for field in "domain_info", "value_count", "lifecycle_stage":
            feature.ClearField(field)
        if feature.name.startswith(FEATURE_PREFIX) or feature.name == VALUE:
            presence = min(_get_presence_fraction(feature.name, split) for split in splits)
            feature.presence.CopyFrom(schema_pb2.FeaturePresence(min_fraction=presence / 2))
        elif feature.name in ("label", "item"):
            feature.unique_constraints.min = 2
            feature.unique_constraints.max = 2**31 - 1
        elif feature.name == BLANK_FRACTION_COLUMN:
            feature.float_domain.max = MAX_BLANK_FRACTION
        elif feature.name == "time":
            times = next(entry for entry in splits[0].features if entry.path.step == ["time"])
            feature.int_domain.min = int(times.num_stats.min) - TEN_YEARS_IN_TICKS
            now = time.time() * TICKS_PER_SECOND
            feature.int_domain.max = int(max(times.num_stats.max, now)) + TEN_YEARS_IN_TICKS


def _get_presence_fraction(name: str, split: statistics_pb2.DatasetFeatureStatistics) -> float:
    """Returns the fraction of the examples in `split` that have the feature `name`."""
    for feature in split.features:
        if feature.path.step == [name] and (kind := feature.WhichOneof("stats")):
            return getattr(feature, kind).common_stats.num_non_missing / split.num_examples
    return 0.0
