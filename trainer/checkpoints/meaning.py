"""What a checkpoint's values mean: a table's rows are nothing without their vocabulary."""

import dataclasses
import json
import os
import zlib

import numpy as np
import tensorflow as tf

from trainer import storage
from trainer.checkpoints.bundle import Entry, Reader, TensorInfo
from trainer.features.columns import is_named
from trainer.schema import Schema, Table

# The schema's JSON, compressed with zlib.
_SCHEMA = "trainer/schema"
# For a checkpoint that lacks that: in its run, in that run's best/, and in an export.
_BESIDE = ("state/run.json", "../state/run.json", "../assets.extra/schema.json")


def entries(schema: Schema) -> list[Entry]:
    """None for a schema that gives the model its data as it is."""
    if not (schema.table or any(is_named(label) for label in schema.all_labels.values())):
        return []
    text = json.dumps(_essence(schema).to_json())
    packed = np.frombuffer(zlib.compress(text.encode(), 1), np.uint8)
    return [(TensorInfo(_SCHEMA, packed.shape, tf.uint8).whole(), packed)]


def schema_of(reader: Reader) -> Schema | None:
    if _SCHEMA in reader.tensors:
        return Schema.from_json(json.loads(zlib.decompress(reader.get(_SCHEMA).tobytes())))
    folder = os.path.dirname(reader.prefix)
    for name in _BESIDE:
        start = os.path.dirname(folder) if name.startswith("../") else folder
        if saved := storage.read_json(os.path.join(start, name.removeprefix("../"))):
            return Schema.from_json(saved.get("schema", saved))
    return None


def _essence(schema: Schema) -> Schema:
    """Without how the files were written."""
    if not schema.table:
        return schema
    columns = tuple(
        dataclasses.replace(column, format="", missing=None) for column in schema.table.columns
    )
    revision = schema.table.revision
    table = Table(columns=columns, rows=0, has_header=True, missing=(), revision=revision)
    return dataclasses.replace(schema, table=table)
