"""Stores a schema's item catalog and feature vocabularies as Parquet files."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tfreq.data.examples.catalog import Catalog, ItemVersions
from tfreq.data.examples.content import PcaProjection
from tfreq.data.examples.feature_encoders import ContentEncoder, FeatureEncoder
from tfreq.data.examples.schema import Schema
from tfreq.data.features import Feature
from tfreq.data.timeline import Timeline
from tfreq.utils import storage
from tfreq.utils.ids import NUM_RESERVED_IDS, UNKNOWN


def write_schema(schema: Schema, directory: str) -> dict[str, Any]:
    """Writes `schema` to `directory`, and returns the JSON entries that `read_schema` needs."""
    _write_catalog(schema.catalog, directory)
    for encoder in schema.encoders:
        write_table(_get_table_path(directory, encoder.feature.name), {"value": encoder.vocabulary})
        if isinstance(encoder, ContentEncoder):
            _write_content_vectors(encoder, directory)
    versions = schema.catalog.versions
    return {
        **({"item_versions": _write_versions(versions, directory)} if versions else {}),
        "known_items": schema.catalog.num_embedded,
        "closed_catalogue": schema.catalog.is_closed,
        "features": [_describe_encoder(encoder) for encoder in schema.encoders],
    }


def read_schema(manifest: Mapping[str, Any], directory: str) -> Schema:
    """Reads a schema from `directory`. `manifest` has the entries that `write_schema` returned."""
    encoders = tuple(_read_encoder(entry, directory) for entry in manifest["features"])
    return Schema(_read_catalog(manifest, encoders, directory), encoders)


def _write_catalog(catalog: Catalog, directory: str) -> None:
    """Writes each item's id and encoded attributes, without the rows of the reserved indices."""
    columns = {"id": catalog.ids}
    for index, attribute_ids in enumerate(catalog.attributes.T):
        columns[f"attribute_{index}"] = attribute_ids[NUM_RESERVED_IDS:]
    if catalog.in_item_table is not None:
        columns["listed"] = catalog.in_item_table[NUM_RESERVED_IDS:]
    if catalog.values is not None:
        columns["value"] = catalog.values[NUM_RESERVED_IDS:]
    write_table(_get_table_path(directory, "items"), columns)


def _write_versions(versions: ItemVersions, directory: str) -> dict[str, Any]:
    """Writes each timeline to a Parquet file, and returns the JSON entry of `_read_versions`."""
    for kind, timelines in {"ids": versions.ids, "numbers": versions.numbers}.items():
        for name, timeline in timelines.items():
            values = timeline.values
            if kind == "ids":
                values = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
            columns = {"item": timeline.keys, "time": timeline.times, "value": values}
            write_table(_get_timeline_path(directory, name, kind), columns)
    return {
        "ids": list(versions.ids),
        "numbers": list(versions.numbers),
        # As text, because JSON has no infinity.
        "catalog_time": repr(float(versions.catalog_time)),
    }


def _read_versions(entry: Mapping[str, Any], item_count: int, directory: str) -> ItemVersions:
    """Reads the timelines that the JSON `entry` lists, for a catalog of `item_count` indices."""

    def read_timeline(name: str, kind: str) -> Timeline:
        """Reads the timeline of the column `name`. `kind` is "ids" or "numbers"."""
        table = read_table(_get_timeline_path(directory, name, kind))
        column = table["value"].combine_chunks()
        if kind == "ids":
            values = column.flatten().to_numpy().reshape(-1, column.type.list_size)
        else:
            values = column.to_numpy()
        offsets = np.searchsorted(table["item"].to_numpy(), np.arange(item_count + 1))
        return Timeline(offsets.astype("int32"), table["time"].to_numpy(), values)

    return ItemVersions(
        ids={name: read_timeline(name, "ids") for name in entry["ids"]},
        numbers={name: read_timeline(name, "numbers") for name in entry["numbers"]},
        catalog_time=float(entry["catalog_time"]),
    )


def _get_timeline_path(directory: str, name: str, kind: str) -> str:
    """Returns the path of the Parquet file for the timeline of `kind` of the column `name`."""
    return _get_table_path(directory, f"{name.replace(' ', '-')}-version-{kind}")


def _read_catalog(
    manifest: Mapping[str, Any], encoders: Sequence[FeatureEncoder], directory: str
) -> Catalog:
    """Reads the item catalog, and restores the rows of the padding and unknown indices."""
    table = read_table(_get_table_path(directory, "items"))
    in_item_table = None
    if "listed" in table.column_names:
        in_item_table = np.append([False] * NUM_RESERVED_IDS, table["listed"])
        table = table.drop_columns("listed")
    values = None
    if "value" in table.column_names:
        values = np.append(np.full(NUM_RESERVED_IDS, np.nan, "float32"), table["value"])
        table = table.drop_columns("value")
    item_ids, *attribute_columns = table.columns
    attributes = np.zeros((NUM_RESERVED_IDS + len(item_ids), len(attribute_columns)), dtype="int32")
    for index, column in enumerate(attribute_columns):
        attributes[NUM_RESERVED_IDS:, index] = column
    item_encoders = [encoder for encoder in encoders if encoder.feature.scope == "item"]
    attributes[UNKNOWN] = [
        encoder.missing_id for encoder in item_encoders for _ in range(encoder.slot_count)
    ]
    versions = None
    if entry := manifest.get("item_versions"):
        versions = _read_versions(entry, len(attributes), directory)
    return Catalog(
        ids=item_ids.combine_chunks(),
        num_embedded=manifest["known_items"],
        attributes=attributes,
        in_item_table=in_item_table,
        is_closed=manifest.get("closed_catalogue", False),
        values=values,
        versions=versions,
    )


def _describe_encoder(encoder: FeatureEncoder) -> dict[str, Any]:
    """Returns a JSON-serializable dict of the encoder's `Feature` arguments and two more keys.

    `slots` is the number of ids per value, and `steady` is False if the feature is suspected of
    label leakage.
    """
    return {
        **encoder.feature.to_arguments(),
        "slots": encoder.slot_count,
        "steady": encoder.is_static,
    }


def _read_encoder(entry: Mapping[str, Any], directory: str) -> FeatureEncoder:
    """Restores a feature's encoder from its JSON `entry` and its Parquet files in `directory`."""
    feature_arguments = dict(entry)
    slot_count = feature_arguments.pop("slots")
    is_static = feature_arguments.pop("steady", True)
    feature = Feature(**feature_arguments)
    vocabulary = read_table(_get_table_path(directory, feature.name))["value"].combine_chunks()
    if not feature.is_content:
        return FeatureEncoder(feature, vocabulary, slot_count, is_static)
    projection, vectors = _read_content_vectors(feature, directory)
    return ContentEncoder(
        feature, vocabulary, slot_count, is_static, projection=projection, vectors=vectors
    )


def _write_content_vectors(encoder: ContentEncoder, directory: str) -> None:
    """Writes a text or vector feature's vectors and projection, as one row of flattened arrays."""
    projection = encoder.projection
    arrays = {"vectors": encoder.vectors, "mean": projection.mean, "basis": projection.basis}
    columns = {
        name: pa.LargeListArray.from_arrays([0, array.size], array.ravel())
        for name, array in arrays.items()
    }
    columns["fingerprint"] = [projection.fingerprint]
    write_table(_get_table_path(directory, f"{encoder.feature.name}-content"), columns)


def _read_content_vectors(feature: Feature, directory: str) -> tuple[PcaProjection, np.ndarray]:
    """Reads the projection and the `[ids, dimensions]` vectors of a text or vector feature."""
    table = read_table(_get_table_path(directory, f"{feature.name}-content"))
    mean = table["mean"][0].values.to_numpy()
    basis = table["basis"][0].values.to_numpy().reshape(len(mean), -1)
    projection = PcaProjection(mean, basis, table["fingerprint"][0].as_py())
    vectors = table["vectors"][0].values.to_numpy().reshape(-1, projection.dimensions)
    return projection, vectors


def write_table(path: str, columns: Mapping[str, Any]) -> None:
    """Writes `columns` atomically to the Parquet file `path`, with page checksums."""
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer, write_page_checksum=True)
    storage.write_bytes(path, buffer.getvalue())


def read_table(path: str) -> pa.Table:
    """Reads the Parquet file `path`, and verifies its page checksums."""
    content = pa.BufferReader(storage.read_bytes(path))
    return pq.ParquetFile(content, page_checksum_verification=True).read()


def _get_table_path(directory: str, table_name: str) -> str:
    """Returns the path of the Parquet file for `table_name`."""
    return storage.join(directory, f"{table_name}.parquet")
