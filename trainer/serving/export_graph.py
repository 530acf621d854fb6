"""The graph of an export. It fixes neither the step nor the rows of a keyed table.

So a server can bring an export up to date by assigning its variables. A keyed table is three:

- NAME has the vectors.
- NAME/index has the mixed keys, in order. A lookup bisects it, so there is nothing to initialise.
- NAME/index/rows has the row of each key's vector. In an export the vectors are in the keys' order,
  and it is empty.
"""

import hashlib
import os
from collections.abc import Mapping, Sequence

import tensorflow as tf

from trainer import storage
from trainer.base import mixing
from trainer.base.digest import graph_digest
from trainer.base.graphs import on_host, scratch_variable
from trainer.checkpoints import contents
from trainer.checkpoints.bundle import TensorInfo
from trainer.model import ModelLike
from trainer.schema import Schema
from trainer.serving.signatures import build_signatures
from trainer.tracing.building import unknown_variable
from trainer.tracing.keyed_tables import KeyedTable
from trainer.tracing.specs import Request

v1 = tf.compat.v1


class ExportGraph:
    """Builds a model's signatures in a new graph, for weights that are like these `tensors`."""

    def __init__(
        self, model: ModelLike, schema: Schema, seed: int, tensors: Mapping[str, TensorInfo]
    ) -> None:
        self._tensors = tensors
        self.variables: dict[str, tf.Variable] = {}
        # What the model was given: the value of a named variable, or a variable itself.
        self.reads: list[tuple[str, tf.Tensor]] = []
        self.writable: dict[str, tf.Variable] = {}
        # For each keyed table: whether it forgets keys.
        self.keyed: dict[str, bool] = {}
        self.graph = tf.Graph()
        with self.graph.as_default():
            step = self._read(contents.STEP, (), tf.int64)
            self.signatures = build_signatures(model, schema, seed, step, self._supply)

    def digest(self, layout_hash: int | None) -> str:
        """If it is the same for two exports, then the updates for one also suit the other."""
        built, names = self.signatures, []
        results = self.graph.get_collection(v1.GraphKeys.TABLE_INITIALIZERS)
        for name, signature in (built.general | built.for_labels | built.named).items():
            inputs, outputs = sorted(signature.inputs), sorted(signature.outputs)
            names.append((name, inputs, outputs))
            infos = [*map(signature.inputs.get, inputs), *map(signature.outputs.get, outputs)]
            results += [self.graph.get_tensor_by_name(info.name) for info in infos]
        paths = map(tf.get_static_value, self.graph.get_collection(v1.GraphKeys.ASSET_FILEPATHS))
        assets = [hashlib.blake2b(storage.read_bytes(os.fsdecode(p))).digest() for p in paths]
        computed = graph_digest(self.graph, results, is_exact=True)
        facts = (computed, names, [*self.variables], assets, layout_hash)
        return hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()

    def _supply(self, request: Request) -> tf.Tensor | tf.Variable | KeyedTable:
        name = request.name
        if name not in self._tensors:
            raise unknown_variable(name)
        saved = self._tensors[name]
        if request.keying:
            self.keyed[name] = self.keyed.get(name) or bool(request.keying.max_idle_steps)
            return _keyed_table(
                self._read(name, (None, saved.shape[1]), saved.dtype, trainable=True),
                self._read(name + contents.INDEX, [None], tf.int64),
                self._read(name + contents.INDEX_ROWS, [None], tf.int32),
            )
        if request.trainable:
            return self._read(name, saved.shape, saved.dtype, trainable=True)
        return self.writable.setdefault(name, self._variable(name, saved.shape, saved.dtype, False))

    def _variable(
        self, name: str, shape: Sequence[int | None], dtype: tf.DType, trainable: bool
    ) -> tf.Variable:
        if name not in self.variables:
            with tf.init_scope(), self.graph.name_scope(None):
                self.variables[name] = scratch_variable(shape, dtype, name, trainable=trainable)
            # The model's own view of it is listed there.
            listed = self.graph.get_collection_ref(v1.GraphKeys.TRAINABLE_VARIABLES)
            listed[:] = [each for each in listed if each is not self.variables[name]]
        return self.variables[name]

    def _read(
        self, name: str, shape: Sequence[int | None], dtype: tf.DType, *, trainable: bool = False
    ) -> tf.Tensor:
        variable = self._variable(name, shape, dtype, trainable)
        # Outside any cond or loop, where the dry run could not feed it.
        with tf.init_scope():
            value = tf.convert_to_tensor(variable)
        self.reads.append((name, value))
        return value


def _keyed_table(vectors: tf.Tensor, index: tf.Tensor, rows: tf.Tensor) -> KeyedTable:
    width, is_in_order = vectors.shape[1], tf.equal(tf.size(rows), 0)

    def look_up(keys: tf.Tensor, training: bool) -> tf.Tensor:
        with on_host():
            mixed = mixing.mix(tf.reshape(keys, [1, -1]))
            first, after = (
                tf.reshape(search(sorted_inputs=index[None], values=mixed), [-1])
                for search in (tf.raw_ops.LowerBound, tf.raw_ops.UpperBound)
            )
            known = tf.where(after > first)
            places = tf.gather_nd(first, known)
            own = tf.cond(is_in_order, lambda: places, lambda: tf.gather(rows, places))
        shape = tf.stack([tf.size(keys, tf.int64), width])
        found = tf.scatter_nd(known, tf.gather(vectors, own), shape)
        shaped = tf.reshape(found, tf.concat([tf.shape(keys), [width]], 0))
        return tf.ensure_shape(shaped, keys.shape.concatenate([width]))

    def all_rows() -> tuple[tf.Tensor, tf.Tensor]:
        ordered = tf.cond(
            is_in_order, lambda: vectors[: tf.size(index)], lambda: tf.gather(vectors, rows)
        )
        return mixing.unmix(index), tf.ensure_shape(ordered, [None, width])

    return KeyedTable(look_up, all_rows)
