"""Writes a new run's first values as the checkpoint of step 0.

Every session then starts by restoring, so a run begins from the same values in every mode and on
any cluster, and a table is never held whole.
"""

import copy
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.checkpoints import bundle
from trainer.checkpoints.catalog import Catalog, bookkeeping
from trainer.devices import without_gpus
from trainer.errors import ConfigError
from trainer.model import stable_seed
from trainer.pipeline.plan import Position
from trainer.variables.inventory import Inventory, VariableSpec

v1 = tf.compat.v1


def write_initial(
    catalog: Catalog,
    inventory: Inventory,
    seed: int,
    warm: tuple[bundle.Reader, Mapping[str, str]] | None,
) -> None:
    """`warm` is a checkpoint, and its name for each variable that it supplies."""
    reader, sources = warm or (None, {})
    catalog.remove_files(lambda step: True)
    with bundle.draft(catalog.folder) as draft:
        bundle.write_parts(
            draft, _entries(inventory, seed, catalog.config, reader, sources), catalog.config
        )
        catalog.publish(draft, 0, keep=1)


def _entries(
    inventory: Inventory, seed: int, config: Any, reader: Any, sources: Mapping[str, str]
) -> Iterator[bundle.Entry]:
    with inventory.graph.as_default():
        fresh = {
            (spec.name, rows): _first_value(spec, rows, inventory.initializers[spec.name], seed)
            for spec in inventory.specs
            if spec.name not in sources
            for rows in bundle.ranges(spec)
        }
    config = without_gpus(config)
    config.graph_options.place_pruned_graph = True
    # Folding would keep every slice of a constant table in the graph.
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    with v1.Session(graph=inventory.graph, config=config) as session:
        for spec in inventory.specs:
            for rows in bundle.ranges(spec):
                if spec.name in sources:
                    value = reader.read(sources[spec.name], rows)
                else:
                    value = fresh[spec.name, rows]
                    value = session.run(value) if tf.is_tensor(value) else value
                value = np.asarray(value, spec.dtype.as_numpy_dtype)
                yield spec.name, bundle.slice_spec(spec.shape, *rows), value
    yield from bookkeeping(Position(), len(inventory.specs))


def _first_value(spec: VariableSpec, rows: tuple[int, int], initializer: Any, seed: int) -> Any:
    start, stop = rows
    shape = (stop - start, *spec.shape[1:]) if spec.shape else ()
    if initializer is None:
        floating = spec.dtype.is_floating
        initializer = v1.glorot_uniform_initializer() if floating else v1.zeros_initializer()
    if isinstance(initializer, type):
        initializer = initializer()
    if np.ndim(getattr(initializer, "value", 0)) and shape != spec.shape:
        initializer = np.reshape(initializer.value, spec.shape)
    if callable(initializer) and not inspect.signature(initializer).parameters:
        initializer = initializer()
    if not callable(initializer):
        if tuple(initializer.shape) != spec.shape:
            raise ConfigError(
                f"Variable {spec.name!r} has shape {spec.shape}, but its initializer has "
                f"{tuple(initializer.shape)}. Make them equal."
            )
        return initializer if shape == spec.shape else initializer[start:stop]
    # A Keras initializer draws its seed in its constructor, and then repeats the same numbers.
    given = getattr(initializer, "_init_seed", getattr(initializer, "seed", None))
    if hasattr(initializer, "seed") and (given is None or start):
        initializer = copy.copy(initializer)
        initializer.seed = stable_seed(seed, f"{spec.name}/{start}")
    arguments: dict[str, Any] = {"dtype": spec.dtype}
    if shape != spec.shape and "partition_info" in inspect.signature(initializer).parameters:
        arguments["partition_info"] = types.SimpleNamespace(full_shape=spec.shape)
    return tf.convert_to_tensor(initializer(list(shape), **arguments))
