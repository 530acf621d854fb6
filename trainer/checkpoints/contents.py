"""The tensors that a checkpoint holds. Stored runs depend on every name here.

An *ordinary checkpoint* has each variable under its own name, and each optimizer slot under
`VARIABLE/SLOT`. The trainer's own facts are under `trainer/`.

A *keyed table* has its vectors under its name, beside their keys. Its rows are in the order of
their mixed keys. So each ps's rows are a slice however many ps tasks there are, equal tables have
equal tensors, and an export finds a key by bisection.

A *delta* has, of each table, only the rows that changed since its parent. Under its own name the
table has no rows. They are in numbered pieces. A piece has some tables' rows end to end, in the
order of the tables' names, beside each table's ids. So one call writes or reads a piece, however
many tables there are. A keyed table's id is a key and its last step.
"""

import dataclasses
import json
import re
import zlib
from collections.abc import Collection, Container

import numpy as np
import tensorflow as tf

from trainer.checkpoints.bundle import Entry, Reader, Slice, TensorInfo, integers
from trainer.optimizers import Slot
from trainer.pipeline.plan import Position
from trainer.schema import Schema, Table

STEP = "global_step"
_POSITION = "trainer/position"  # the frontier, and then each gap's start and stop
_PART = "trainer/part"  # its number, and the examples before it. Absent means the first
_COUNT = "trainer/tensors"  # how many, because a reader silently skips a damaged block of the index
BOOKKEEPING = (STEP, _POSITION, _PART, _COUNT)
_SCHEMA = "trainer/schema"  # its JSON, compressed with zlib
# Followed by a variable's name: the step at which its slots began, on weights trained before.
SLOTS_BEGAN = "trainer/slots_began/"
# Begins the names of the counters of one of TensorFlow's or Keras's optimizers.
OPTIMIZER = "trainer/optimizer/"

# Each follows a keyed table's name.
KEYS = "/keys"
LAST_STEPS = "/last_steps"
CANDIDATES = "/candidates"  # the keys not yet admitted: a key, its last step and its count a row
KEYED_COLUMNS = (KEYS, LAST_STEPS, CANDIDATES)
INDEX = "/index"  # only in an export: the mixed keys
INDEX_ROWS = "/index/rows"
# Followed by a keyed table's name: how many rows it has ever been given.
ADDED = "trainer/added/"

# Only in a delta.
PARENT_STEP = "trainer/parent/step"
PARENT_DIGEST = "trainer/parent/digest"
# Followed by a keyed table's name: a key whose last step is earlier has been forgotten.
OLDEST = "trainer/oldest/"
PIECES = "trainer/changes/"
PIECE_IDS = re.compile(PIECES + r"(?P<piece>\d+)/ids/(?P<table>.+)")
# Stands for the variables, their slots and their rules. A delta has the same as its parent.
LAYOUT_HASH = "trainer/kinship"


def is_own(name: str) -> bool:
    """Whether a tensor is the trainer's, and not the model's or an optimizer's."""
    return name == STEP or name.startswith("trainer/")


def bookkeeping(position: Position, names: Collection[str]) -> list[Entry]:
    """The entries that complete a checkpoint which has tensors of these names."""
    edges = [edge for gap in position.gaps for edge in gap]
    return [
        integers(STEP, position.step),
        integers(_POSITION, [position.frontier, *edges]),
        integers(_PART, [position.part, position.earlier]),
        integers(_COUNT, len({*names, *BOOKKEEPING})),
    ]


def read_position(reader: Reader) -> Position:
    """Reads the bookkeeping back. Raises ValueError if some tensors have been lost."""
    if reader.get(_COUNT) != len(reader.tensors):
        raise ValueError("its index does not match its contents")
    frontier, *edges = reader.get(_POSITION).tolist()
    gaps = tuple(zip(edges[::2], edges[1::2], strict=True))
    part = reader.get(_PART).tolist() if _PART in reader.tensors else ()
    return Position(int(reader.get(STEP)), frontier, gaps, *part)


def slot_of(weights: Slice, slot: Slot) -> Slice:
    """Where a checkpoint has a slot for these weights."""
    variable = weights.tensor
    name = (slot._replace(prefix="") if is_own(variable.name) else slot).name_for(variable.name)
    shape = variable.shape[:1] if slot.per_row else variable.shape
    return Slice(TensorInfo(name, shape, variable.dtype), weights.rows)


def is_keyed(name: str, tensors: Container[str]) -> bool:
    return ADDED + name in tensors


def describe_keyed(vectors: TensorInfo) -> str:
    return f"a keyed table of width {vectors.shape[1]}"


def keyed_column(table: str, suffix: str, rows: int) -> TensorInfo:
    shape = (rows, 3) if suffix == CANDIDATES else (rows,)
    return TensorInfo(table + suffix, shape, tf.int64)


def piece_values(piece: int) -> str:
    """The name of a piece's rows. Slots follow it, as they follow a variable's."""
    return f"{PIECES}{piece}/values"


def piece_ids(piece: int, table: str) -> str:
    return f"{PIECES}{piece}/ids/{table}"


def schema_entries(schema: Schema) -> list[Entry]:
    """Stores how the data was encoded, since a table's rows mean nothing without its vocabulary.

    A schema that gives the model its data as it is needs no entry.
    """
    if not (schema.table or any(label.has_named_classes for label in schema.all_labels.values())):
        return []
    text = json.dumps(_without_file_formats(schema).to_json())
    packed = np.frombuffer(zlib.compress(text.encode(), 1), np.uint8)
    return [(TensorInfo(_SCHEMA, packed.shape, tf.uint8).whole(), packed)]


def read_schema(reader: Reader) -> Schema | None:
    if _SCHEMA not in reader.tensors:
        return None
    return Schema.from_json(json.loads(zlib.decompress(reader.get(_SCHEMA).tobytes())))


def _without_file_formats(schema: Schema) -> Schema:
    if not schema.table:
        return schema
    columns = tuple(
        dataclasses.replace(column, format="", missing=None) for column in schema.table.columns
    )
    revision, began_with = schema.table.revision, schema.table.began_with
    table = Table(
        columns=columns,
        rows=0,
        has_header=True,
        missing=(),
        revision=revision,
        began_with=began_with,
    )
    return dataclasses.replace(schema, table=table)
