"""Writes a new run's first values as the checkpoint of step 0.

Every session then starts by restoring, so a run begins from the same values in every mode and on
any cluster, and an embedding is never held whole.
"""

import copy
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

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
    notes: Sequence[bundle.Entry],
) -> None:
    """Writes the checkpoint, with these `notes`. `warm` supplies any values from a warm start."""
    catalog.remove(lambda stem: True)
    with bundle.draft(catalog.folder) as draft:
        draft.add(_entries(inventory, seed, warm))
        for spec in inventory.specs:
            if spec.keying:
                draft.add(_keyed_entries(spec, warm))
        draft.add(notes)
        catalog.publish(draft, Position(), keep=1)


def _entries(inventory: Inventory, seed: int, warm: Match | None) -> Iterator[bundle.Entry]:
    slices = [piece for spec in inventory.specs if not spec.keying for piece in spec.slices()]
    with inventory.graph.as_default():
        fresh = {
            piece: _first_value(piece, inventory.initializers[piece.tensor.name], seed)
            for piece in slices
            if not (warm and piece.tensor.name in warm.sources)
        }
    config = without_gpus(ConfigProto())
    config.graph_options.place_pruned_graph = True
    # Folding would keep every slice of a constant embedding in the graph.
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    with v1.Session(graph=inventory.graph, config=config) as session:
        for piece in slices:
            value = warm.read(piece) if warm and piece not in fresh else fresh[piece]
            value = session.run(value) if tf.is_tensor(value) else value
            yield piece, np.asarray(value, piece.tensor.dtype.as_numpy_dtype)


def _keyed_entries(spec: VariableSpec, warm: Match | None) -> Iterator[bundle.Entry]:
    name = spec.name
    count = warm.count_keys(name) if warm and name in warm.sources else 0
    for piece in spec.with_rows(count).slices():
        values = warm.read(piece) if warm and count else np.empty(piece.shape)
        yield piece, np.asarray(values, np.float32)
    for piece in contents.keyed_column(name, contents.KEYS, count).slices():
        zeros = np.zeros(piece.shape, np.int64)
        yield piece, warm.read_keys(name, piece.rows) if warm and count else zeros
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
    if type(initializer).__module__.startswith("tf_keras."):
        return initializer.from_config({**initializer.get_config(), "seed": seed})
    initializer = copy.copy(initializer)
    initializer.seed = seed
    return initializer
