"""Writes a new run's first values as the checkpoint of step 0.

Every session then starts by restoring, so a run begins from the same values in every mode and on
any cluster, and an embedding is never held whole.
"""

import contextlib
import copy
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from trainer.base import mixing
from trainer.base.graphs import ConfigProto, without_gpus
from trainer.base.hashing import stable_seed
from trainer.checkpoints import bundle, contents
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.warm_start import Match
from trainer.errors import ConfigError
from trainer.pipeline.plan import Position
from trainer.tracing.inventory import Inventory
from trainer.tracing.specs import VariableSpec

v1 = tf.compat.v1


def write_initial(
    catalog: Catalog,
    inventory: Inventory,
    seed: int,
    warm: Match | None,
    vectors: Mapping[str, "KeyedRows"],
    notes: Sequence[bundle.Entry],
) -> None:
    """Writes the checkpoint, with these `notes`. A warm start gives `warm` and any `vectors`."""
    catalog.remove(lambda stem: True)
    with bundle.draft(catalog.folder) as draft:
        fixed = [piece for spec in inventory.specs if not spec.keying for piece in spec.slices()]
        loaded = warm.sources if warm else {}
        fresh = [piece for piece in fixed if piece.tensor.name not in loaded]
        with FirstValues(inventory, seed, fresh) as first:
            for piece in fixed:
                values = (
                    warm.read(piece) if warm and piece.tensor.name in loaded else first.of(piece)
                )
                draft.add([(piece, np.asarray(values, piece.tensor.dtype.as_numpy_dtype))])
        for spec in inventory.specs:
            if spec.name in vectors:
                draft.add(keyed_entries(spec, vectors[spec.name]))
            elif spec.keying:
                draft.add(keyed_entries(spec, warm if spec.name in loaded else None))
        draft.add(notes)
        catalog.publish(draft, Position(), keep=1)


class KeyedRows(Protocol):
    """First rows for a keyed table, in the order of their mixed keys."""

    def count_keys(self, name: str) -> int: ...

    def read_keys(self, name: str, rows: range) -> np.ndarray: ...

    def read(self, wanted: bundle.Slice) -> np.ndarray: ...


class FirstValues(contextlib.AbstractContextManager["FirstValues"]):
    """Runs a model's initializers for some slices of its variables, one at a time."""

    def __init__(self, inventory: Inventory, seed: int, slices: Sequence[bundle.Slice]) -> None:
        with inventory.graph.as_default():
            self._values = {
                piece: _first_value(piece, inventory.initializers[piece.tensor.name], seed)
                for piece in slices
            }
        config = without_gpus(ConfigProto())
        config.graph_options.place_pruned_graph = True
        # Folding would keep every slice of a constant embedding in the graph.
        config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
        self._session = v1.Session(graph=inventory.graph, config=config)

    def __exit__(self, *exception: object) -> None:
        self._session.close()

    def of(self, piece: bundle.Slice) -> np.ndarray:
        value = self._values[piece]
        value = self._session.run(value) if tf.is_tensor(value) else value
        return np.asarray(value, piece.tensor.dtype.as_numpy_dtype)


def first_vectors(table: VariableSpec, keys: np.ndarray) -> np.ndarray:
    """The vectors that these keys would get on being admitted to a keyed table."""
    assert table.keying
    with tf.Graph().as_default(), v1.Session(config=without_gpus(ConfigProto())) as session:
        codes = v1.placeholder(tf.int64, [None])
        deviations = tf.fill(tf.shape(codes), table.keying.stddev)
        vectors = mixing.first_values(codes, deviations, table.shape[1], table.keying.seed)
        return np.array(session.run(vectors, {codes: mixing.mix(keys) ^ mixing.salt(table.name)}))


def keyed_entries(spec: VariableSpec, given: KeyedRows | None) -> Iterator[bundle.Entry]:
    """All that a checkpoint has of a keyed table that is yet to be trained."""
    name = spec.name
    count = given.count_keys(name) if given else 0
    for piece in spec.with_rows(count).slices():
        values = given.read(piece) if given and count else np.empty(piece.shape)
        yield piece, np.asarray(values, np.float32)
    for piece in contents.keyed_column(name, contents.KEYS, count).slices():
        zeros = np.zeros(piece.shape, np.int64)
        yield piece, given.read_keys(name, piece.rows) if given and count else zeros
        yield piece.named(name + contents.LAST_STEPS), zeros
    yield contents.keyed_column(name, contents.CANDIDATES, 0).whole(), np.empty((0, 3), np.int64)
    yield bundle.integers(contents.ADDED + name, count)


def _first_value(piece: bundle.Slice, initializer: Any, seed: int) -> tf.Tensor | np.ndarray:
    spec, rows = piece
    if initializer is None:
        floating = spec.dtype.is_floating
        initializer = v1.glorot_uniform_initializer() if floating else v1.zeros_initializer()
    if isinstance(initializer, type):
        initializer = initializer()
    if np.ndim(getattr(initializer, "value", 0)) and not piece.is_whole:
        initializer = np.reshape(initializer.value, spec.shape)
    if callable(initializer) and not inspect.signature(initializer).parameters:
        initializer = initializer()
    if not callable(initializer):
        if tuple(initializer.shape) != spec.shape:
            raise ConfigError(
                f"Variable {spec.name!r} has shape {spec.shape}, but its initializer has "
                f"{tuple(initializer.shape)}. Make them equal."
            )
        return initializer if piece.is_whole else initializer[rows.start : rows.stop]
    if hasattr(initializer, "seed") and (rows.start or _given_seed(initializer) is None):
        initializer = _seeded(initializer, stable_seed(seed, f"{spec.name}/{rows.start}"))
    arguments = {"dtype": spec.dtype}
    if not piece.is_whole and "partition_info" in inspect.signature(initializer).parameters:
        arguments["partition_info"] = types.SimpleNamespace(full_shape=spec.shape)
    return tf.convert_to_tensor(initializer(list(piece.shape), **arguments))


def _given_seed(initializer: Any) -> object:
    """Returns the user's seed. Keras draws one if there is none, which its config leaves out."""
    config = initializer.get_config() if hasattr(initializer, "get_config") else {}
    return config.get("seed", initializer.seed)


def _seeded(initializer: Any, seed: int) -> Callable[..., tf.Tensor]:
    # tf_keras reads a seed only in the constructor.
    # These have given their seed to a generator of their own.
    module = type(initializer).__module__
    if module.startswith("tf_keras.") or (
        module.endswith("init_ops_v2") and initializer.seed is not None
    ):
        return initializer.from_config({**initializer.get_config(), "seed": seed})
    initializer = copy.copy(initializer)
    initializer.seed = seed
    return initializer
