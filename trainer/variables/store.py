"""The packed variables of one graph, on the devices that hold them."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from trainer.variables.inventory import Rule, VariableSpec, scratch_variable
from trainer.variables.layout import DenseGroup, Group, TableGroup, make_groups


@dataclasses.dataclass(frozen=True)
class Sparse:
    """Values for some rows of a table group, by unique key."""

    keys: tf.Tensor
    values: tf.Tensor


# What a step contributes to each group. Contributions from several replicas are summed.
Changes = dict[Group, Any]


class Store:
    """`state[group][shard]` lists that shard's weights, then its optimizer slots.

    Tasks that build a store with the same `name` on the same devices share its variables.
    """

    def __init__(
        self,
        specs: Sequence[VariableSpec],
        devices: Sequence[str],
        slots: Mapping[str, float],
        name: str,
        wire_dtype: tf.DType | None = None,
    ) -> None:
        self.devices = list(devices)
        self.slots = slots
        self.name = name
        self.groups = make_groups(specs, len(devices))
        self._wire_dtype = wire_dtype
        self._routes: dict[Any, tuple[list[tf.Tensor], Any]] = {}
        # While this is a list, it collects the time at which each read reaches this task.
        self.arrivals: list[tf.Tensor] | None = None
        self.state = self.allocate("live")

    def allocate(self, label: str) -> dict[Group, list[list[tf.Variable]]]:
        def shard_state(index: int, group: Group, shard: int) -> list[tf.Variable]:
            with tf.device(self.devices[shard]), tf.name_scope(f"{self.name}/{label}/"):
                return [
                    scratch_variable(group.shard_shape, group.dtype, f"{index}_{shard}_{part}")
                    for part in ("weights", *self.slots_of(group))
                ]

        return {
            group: [shard_state(index, group, shard) for shard in range(group.shards)]
            for index, group in enumerate(self.groups)
        }

    def free(self) -> list[tf.Operation]:
        """Ops that give back the store's memory, which a ps would otherwise keep for ever."""
        ops = []
        for shards in self.state.values():
            for shard, variables in enumerate(shards):
                with self.on(shard):
                    ops += [tf.raw_ops.DestroyResourceOp(resource=v.handle) for v in variables]
        return ops

    def slots_of(self, group: Group) -> Mapping[str, float]:
        return self.slots if group.rule is Rule.GRADIENT else {}

    @contextlib.contextmanager
    def on(self, shard: int, after: Sequence[Any] = ()) -> Iterator[None]:
        """Places ops beside a shard, once that shard's entry of `after` has run."""
        with tf.device(self.devices[shard]), tf.control_dependencies(after[shard : shard + 1]):
            yield

    def read(self, group: DenseGroup, after: Sequence[Any] = ()) -> tf.Tensor:
        parts = []
        for shard, (weights, *_) in enumerate(self.state[group]):
            with self.on(shard, after):
                value = tf.raw_ops.ReadVariableOp(resource=weights.handle, dtype=group.dtype)
                parts.append(self.narrow(group, value))
        return self._received(group, tf.concat(parts, 0) if len(parts) > 1 else parts[0])

    def gather(self, group: TableGroup, keys: tf.Tensor, after: Sequence[Any] = ()) -> tf.Tensor:
        """The rows with these keys, fetched in one call to each shard."""
        rows, owners = self._route(group, keys)
        parts = []
        for shard, (weights, *_) in enumerate(self.state[group]):
            with self.on(shard, after):
                parts.append(self.narrow(group, weights.sparse_read(rows[shard])))
        if group.shards > 1:
            places = tf.dynamic_partition(tf.range(tf.size(keys)), owners, group.shards)
            parts = [tf.dynamic_stitch(places, parts)]
        return self._received(group, parts[0])

    def narrow(self, group: Group, value: tf.Tensor) -> tf.Tensor:
        """Weights or gradients in the type that they cross the network in."""
        if self._wire_dtype and group.dtype == tf.float32 and group.rule is Rule.GRADIENT:
            return tf.cast(value, self._wire_dtype)
        return value

    def split(self, changes: Changes) -> list[Changes]:
        """Each shard's part of the changes, with keys turned into that shard's row numbers."""
        parts: list[Changes] = [{} for _ in self.devices]
        for group, change in changes.items():
            if isinstance(group, DenseGroup):
                pieces: list[Any] = group.split(change)
            else:
                assert isinstance(group, TableGroup)
                rows, owners = self._route(group, change.keys)
                values = [change.values]
                if group.shards > 1:
                    values = tf.dynamic_partition(change.values, owners, group.shards)
                pieces = [Sparse(*pair) for pair in zip(rows, values, strict=True)]
            for part, piece in zip(parts, pieces, strict=False):
                part[group] = piece
        return parts

    def apply(self, shard: int, changes: Changes, optimizer: Any, step: tf.Tensor) -> list[Any]:
        done = []
        with self.on(shard):
            for group, change in changes.items():
                state = self.state[group][shard]
                if isinstance(change, Sparse):
                    done.append(optimizer._apply(state, change.values, change.keys, step))
                elif group.rule is Rule.GRADIENT:
                    done.append(optimizer._apply(state, change, None, step))
                elif group.rule is Rule.ADDED:
                    done.append(state[0].assign_add(change, read_value=False))
                else:
                    done.append(state[0].assign(change, read_value=False))
        return done

    def _received(self, group: Group, value: tf.Tensor) -> tf.Tensor:
        if self.arrivals is not None:
            with tf.control_dependencies([value]):
                self.arrivals.append(tf.timestamp())
            # Otherwise one thread could run the whole model before it reads the clock.
            with tf.control_dependencies(self.arrivals[-1:]):
                value = tf.identity(value)
        return tf.cast(value, group.dtype)

    def _route(self, group: TableGroup, keys: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
        """Each shard's row numbers among `keys`, and the shard of each key."""
        if group.shards == 1:
            return [keys], None
        if keys.ref() not in self._routes:
            owners = tf.cast(keys // group.shard_rows, tf.int32)
            rows = tf.dynamic_partition(keys % group.shard_rows, owners, group.shards)
            self._routes[keys.ref()] = (list(rows), owners)
        return self._routes[keys.ref()]
