"""What a worker computes from a batch, as a record that it can compare with the master's.

None of this decides how weights are stored, so it may all change when a whole job is restarted.
"""

import copy
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

from trainer.base.digest import graph_digest
from trainer.base.graphs import scratch_variable
from trainer.optimizers import Optimizer
from trainer.run.layout import Layout
from trainer.run.settings import Settings
from trainer.sources.from_files import continued
from trainer.tracing.inventory import Inventory
from trainer.tracing.specs import VariableSpec
from trainer.tracing.update_graph import Rule

v1 = tf.compat.v1
# By the name of each setting or component: its value, or "#" and a digest.
Computation: TypeAlias = Mapping[str, str]


def describe(settings: Settings, layout: Layout) -> Computation:
    """Describes all that workers must agree on. Devices, hooks, timeouts and paths may differ."""
    values = {
        "Trainer.mode": settings.mode,
        "Trainer.batch_size": settings.batch_size,
        "Trainer.accumulation_steps": settings.accumulation_steps,
        "Trainer.compute_dtype": settings.compute_dtype and settings.compute_dtype.name,
        "Trainer.transfer_dtype": settings.transfer_dtype and settings.transfer_dtype.name,
        "Trainer.seed": settings.seed,
        "Trainer.synthetic_input": settings.synthetic_input,
    }
    specs, optimizations = layout.inventory.specs, layout.assignment.optimizations({})
    trained = [(s, optimizations[s.name].optimizer) for s in specs if s.name in optimizations]
    trained = [pair for pair in trained if not isinstance(pair[1], Rule)]
    traced = [update.digest for update in layout.assignment.updates]
    # Keras picks other ops for some layers when it sees a GPU, so only like is compared with like.
    model = "the model's settings"
    if tf.config.get_visible_devices("GPU"):
        model += " on a GPU"
    contents = {
        "the model's variables or Trainer.freeze": repr(specs),
        model: _model(layout.inventory),
        "the optimizer's learning rate": _rates([optimizer for _, optimizer in trained]),
        "the optimizer's kind or settings": [*_updates(trained), *traced],
        "how Trainer.train_data is read": continued(
            layout.schema, settings.train_data, None, accepts_changes=True
        ).to_json(),
    }
    return {
        **{name: repr(value) for name, value in values.items()},
        **{name: f"#{_digest(content)}" for name, content in contents.items()},
    }


def differences(own: Computation, masters: Computation) -> dict[str, str]:
    """Returns a phrase for each entry that both have, and that differs."""
    found = {}
    for name, value in own.items():
        if masters.get(name, value) != value:
            shown = f"{name} ({value} here, and {masters[name]} on the master)"
            found[name] = name if value.startswith("#") else shown
    return found


def _model(inventory: Inventory) -> list[str]:
    """Digests of the model's training ops, its constraints and its lookup tables' contents."""
    tables = set()
    for op in inventory.graph.get_collection(v1.GraphKeys.TABLE_INITIALIZERS):
        if op.type == "LookupTableImportV2":
            keys, values = map(tf.get_static_value, op.inputs[1:])
            if keys is not None and values is not None:
                pairs = sorted(zip(keys.tolist(), values.tolist(), strict=True))
                tables.add(_digest(repr(pairs)))
    with tf.Graph().as_default() as graph:
        constrained = [
            spec.constraint(v1.placeholder(spec.dtype, spec.shape))
            for spec in inventory.specs
            if spec.constraint
        ]
    step = graph_digest(inventory.graph, inventory.step_results)
    penalties = [f"{spec.name} {spec.l2}" for spec in inventory.specs if spec.l2]
    return [step, graph_digest(graph, constrained), *sorted(tables), *penalties]


def _rates(optimizers: Sequence[Optimizer]) -> list[str]:
    """A digest of each one's rate, as a function of the step."""
    digests = {}
    for optimizer in dict.fromkeys(optimizers):
        with tf.Graph().as_default() as graph:
            rate = optimizer.rate_at(v1.placeholder(tf.int64, []))
        digests[optimizer] = graph_digest(graph, [rate])
    return [digests[optimizer] for optimizer in optimizers]


def _updates(trained: Sequence[tuple[VariableSpec, Optimizer]]) -> list[object]:
    """For each variable, how its gradient is clipped and applied."""
    digests: dict[object, str] = {}
    updates: list[object] = []
    for spec, optimizer in trained:
        row_shape = spec.shape[1:] if spec.is_embedding else ()
        kind = (optimizer, spec.dtype, spec.is_embedding, row_shape)
        if kind not in digests:
            digests[kind] = _update(optimizer, spec, (None, *row_shape))
        updates.append([digests[kind], optimizer.clip_norm, optimizer.clip_value])
    return updates


def _update(optimizer: Optimizer, spec: VariableSpec, shape: Sequence[int | None]) -> str:
    """A digest of one update, whatever the rate."""
    optimizer = copy.copy(optimizer)
    optimizer.learning_rate = 1.0
    slots = optimizer.slots_for(is_embedding=spec.is_embedding)
    with tf.Graph().as_default() as graph:
        shapes = [shape, *(shape[:1] if slot.per_row else shape for slot in slots)]
        state = [scratch_variable(each, spec.dtype, "state") for each in shapes]
        gradient, step = v1.placeholder(spec.dtype, shape), v1.placeholder(tf.int64, [])
        is_by_row = spec.is_embedding and optimizer.lazy
        rows = v1.placeholder(tf.int32, [None]) if is_by_row else None
        update = optimizer.apply(state, gradient, rows, step, None)
    return f"{graph_digest(graph, [update])} {slots}"


def _digest(content: object) -> str:
    return hashlib.blake2b(json.dumps(content).encode(), digest_size=8).hexdigest()
