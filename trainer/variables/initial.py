"""Writes a new run's first values as the checkpoint of step 0.

Every session then starts by restoring, so a run begins from the same values in every mode and on
any cluster, and an embedding is never held whole.
"""

import copy
import inspect
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.base.graphs import ConfigProto, without_gpus
from trainer.base.hashing import stable_seed
from trainer.checkpoints import bundle, keyed
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import SLOTS_BEGAN, bookkeeping
from trainer.checkpoints.matching import Match
from trainer.errors import ConfigError
from trainer.pipeline.plan import Position
from trainer.variables.inventory import Inventory
from trainer.variables.specs import VariableSpec

v1 = tf.compat.v1


def write_initial(
    catalog: Catalog,
    inventory: Inventory,
    seed: int,
    warm: Match | None,
    notes: Sequence[bundle.Entry],
) -> None:
    catalog.remove_files(lambda step: True)
    with bundle.draft(catalog.folder) as draft:
        loaded = (SLOTS_BEGAN + name for name in (warm.sources if warm else ()))
        notes = [*notes, *(bundle.number(name, 0) for name in loaded)]
        tables = [spec for spec in inventory.specs if spec.keying]
        values = _entries(inventory, seed, catalog.config, warm)
        rows = (entry for spec in tables for entry in _keyed_entries(spec, warm))
        draft.write(itertools.chain(values, rows, notes), catalog.config)
        draft.write(bookkeeping(Position(), draft.names), catalog.config)
        catalog.publish(draft, 0, keep=1)


def _entries(
    inventory: Inventory, seed: int, config: ConfigProto, warm: Match | None
) -> Iterator[bundle.Entry]:
    parts = [part for spec in inventory.specs if not spec.keying for part in spec.slices()]
    with inventory.graph.as_default():
        fresh = {
            part: _first_value(part, inventory.initializers[part.tensor.name], seed)
            for part in parts
            if not (warm and part.tensor.name in warm.sources)
        }
    config = without_gpus(config)
    config.graph_options.place_pruned_graph = True
    # Folding would keep every slice of a constant embedding in the graph.
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    with v1.Session(graph=inventory.graph, config=config) as session:
        for part in parts:
            value = warm.read(part) if warm and part not in fresh else fresh[part]
            value = session.run(value) if tf.is_tensor(value) else value
            yield part, np.asarray(value, part.tensor.dtype.as_numpy_dtype)


def _keyed_entries(spec: VariableSpec, warm: Match | None) -> Iterator[bundle.Entry]:
    name = spec.name
    count = warm.count_keys(name) if warm and name in warm.sources else 0
    for part in spec.with_rows(count).slices():
        values = warm.read(part) if warm and count else np.empty(part.shape)
        yield part, np.asarray(values, np.float32)
    for part in keyed.column(name, keyed.KEYS, count).slices():
        zeros = np.zeros(part.shape, np.int64)
        yield part, warm.read_keys(name, part.rows) if warm and count else zeros
        yield part.named(name + keyed.LAST_STEPS), zeros
    yield keyed.column(name, keyed.CANDIDATES, 0).whole(), np.empty((0, 3), np.int64)
    yield bundle.number(keyed.ADDED + name, count)


def _first_value(part: bundle.Slice, initializer: Any, seed: int) -> tf.Tensor | np.ndarray:
    spec, rows = part
    if initializer is None:
        floating = spec.dtype.is_floating
        initializer = v1.glorot_uniform_initializer() if floating else v1.zeros_initializer()
    if isinstance(initializer, type):
        initializer = initializer()
    if np.ndim(getattr(initializer, "value", 0)) and not part.is_whole:
        initializer = np.reshape(initializer.value, spec.shape)
    if callable(initializer) and not inspect.signature(initializer).parameters:
        initializer = initializer()
    if not callable(initializer):
        if tuple(initializer.shape) != spec.shape:
            raise ConfigError(
                f"Variable {spec.name!r} has shape {spec.shape}, but its initializer has "
                f"{tuple(initializer.shape)}. Make them equal."
            )
        return initializer if part.is_whole else initializer[rows.start : rows.stop]
    if hasattr(initializer, "seed") and (rows.start or _given_seed(initializer) is None):
        initializer = _seeded(initializer, stable_seed(seed, f"{spec.name}/{rows.start}"))
    arguments = {"dtype": spec.dtype}
    if not part.is_whole and "partition_info" in inspect.signature(initializer).parameters:
        arguments["partition_info"] = types.SimpleNamespace(full_shape=spec.shape)
    return tf.convert_to_tensor(initializer(list(part.shape), **arguments))


def _given_seed(initializer: Any) -> object:
    """Given none, a Keras initializer draws a seed of its own, which its config leaves out."""
    config = initializer.get_config() if hasattr(initializer, "get_config") else {}
    return config.get("seed", initializer.seed)


def _seeded(initializer: Any, seed: int) -> Callable[..., tf.Tensor]:
    # tf_keras reads a seed only in the constructor.
    if type(initializer).__module__.startswith("tf_keras."):
        return initializer.from_config({**initializer.get_config(), "seed": seed})
    initializer = copy.copy(initializer)
    initializer.seed = seed
    return initializer
