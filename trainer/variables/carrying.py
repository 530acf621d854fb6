"""Works out which of a changed model's values it takes over from a checkpoint, and from where."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from trainer.checkpoints import contents
from trainer.checkpoints.bundle import TensorInfo
from trainer.checkpoints.checkpoint import Chain
from trainer.model import Block, Blocks, ColumnModel, ModelLike
from trainer.schema import Schema
from trainer.tracing.inventory import Inventory
from trainer.tracing.specs import VariableSpec


class Stretch(NamedTuple):
    """Some `rows` of a variable, which come from an old one's rows from `start` on.

    A keyed table has no rows of its own, and takes all of the old one's.
    """

    rows: range
    source: TensorInfo
    start: int = 0


@dataclasses.dataclass(frozen=True)
class Carry:
    """How one variable gets its values.

    What no stretch fills is 0 in the rows of `zeros`, and is otherwise a first value.
    A row that has changed its width keeps its first entries and, with `keeps_last`, its last.
    """

    spec: VariableSpec
    stretches: Sequence[Stretch] = ()
    zeros: Sequence[range] = ()
    keeps_last: bool = False


class Carrying:
    """Pairs the variables of a model with those in a `chain`, given the old and the new `schemas`.

    A built-in model says what its rows stand for, as `old_blocks` do for the chain if they are
    known. In any other model a variable is known by its name, and a table of a `recoded` feature
    starts afresh.
    """

    def __init__(
        self,
        *,
        model: ModelLike,
        inventory: Inventory,
        chain: Chain,
        schemas: tuple[Schema, Schema],
        old_blocks: Mapping[str, Sequence[tuple[str, int]]] | None,
        recoded: Collection[str],
    ) -> None:
        self.inventory, self._chain = inventory, chain
        specs = {spec.name: spec for spec in inventory.specs}
        self._old = chain.variables(specs)
        self._is_built_in = isinstance(model, ColumnModel)
        if old_blocks is None:
            before = blocks_of(model, schemas[0], self._old)
        else:
            before = {name: [Block(*pair) for pair in own] for name, own in old_blocks.items()}
        earlier = {block.meaning for own in before.values() for block in own}
        if isinstance(model, ColumnModel):
            # The old schema may have disowned a column that the chain still has rows for.
            shapes = {name: variable.shape for name, variable in self._old.items()}
            possible = model.row_blocks(schemas[0], shapes, ()).values()
            earlier &= {block.meaning for own in possible for block in own}
        self.blocks = blocks_of(model, schemas[1], specs, earlier)
        self._origins = {
            block.meaning: Stretch(rows, self._old[name], rows.start)
            for name, blocks in before.items()
            if name in self._old
            for block, rows in _spans(blocks)
            if block.meaning in earlier
        }
        self._recoded = {name for f in recoded for name in inventory.indexed_by(f) or ()}
        self.carries = [self._carry(spec) for spec in specs.values()]

    def differences(self) -> Iterator[str]:
        """Yields a sentence for each variable that does not stay as it is."""
        chain, used = self._chain, set()
        for carry in self.carries:
            name, now = carry.spec.name, carry.spec.describe()
            used |= {name, *(stretch.source.name for stretch in carry.stretches)}
            if name not in self._old:
                yield f"{name} is new, as {now}"
            elif not carry.stretches:
                yield f"{name} was {chain.describe(name)}, and starts afresh as {now}"
            elif chain.describe(name) != now:
                yield f"{name} was {chain.describe(name)}, and keeps what it can as {now}"
            elif not self._is_whole(carry):
                yield f"{name} has rows for other columns, and keeps those that remain"
        for name in self._old:
            if name not in used:
                yield f"{name} is gone from the model, and is dropped"

    def slots_began(self, chain: Chain) -> dict[str, int]:
        """What still holds of when each variable's optimizer slots began."""
        kept = {carry.spec.name for carry in self.carries if carry.stretches}
        return {name: step for name, step in chain.slots_began.items() if name in kept}

    def _is_whole(self, carry: Carry) -> bool:
        """Whether each row comes from the same row of the variable of the same name."""
        name, stretches = carry.spec.name, carry.stretches
        is_filled = sum(len(each.rows) for each in stretches) == len(carry.spec.whole().rows)
        return is_filled and all(
            s.source.name == name and s.start == s.rows.start for s in stretches
        )

    def _carry(self, spec: VariableSpec) -> Carry:
        if spec.name in self.blocks:
            return self._by_blocks(spec, self.blocks[spec.name])
        old = self._old.get(spec.name)
        if not old or not self._is_alike(spec, old) or spec.name in self._recoded:
            return Carry(spec)
        shapes = list(zip(spec.shape, old.shape, strict=True))[bool(spec.keying) :]
        has_grown = spec.name in self.inventory.tables and all(new >= was for new, was in shapes)
        if not (self._is_built_in or has_grown or all(new == was for new, was in shapes)):
            return Carry(spec)
        return Carry(spec, [Stretch(spec.whole().rows[: len(old.whole().rows)], old)])

    def _by_blocks(self, spec: VariableSpec, blocks: Sequence[Block]) -> Carry:
        stretches, zeros = [], []
        for block, rows in _spans(blocks):
            origin = self._origins.get(block.meaning)
            kept = 0
            if origin and self._is_alike(spec, origin.source):
                kept = min(len(rows), len(origin.rows))
                stretches.append(origin._replace(rows=rows[:kept]))
            if block.starts_at_zero:
                zeros.append(rows[kept:])
        return Carry(spec, stretches, zeros, any(block.ends_in_bias for block in blocks))

    def _is_alike(self, spec: VariableSpec, old: TensorInfo) -> bool:
        was_keyed = contents.is_keyed(old.name, self._chain.base.tensors)
        is_same_kind = was_keyed == bool(spec.keying) and old.dtype == spec.dtype
        return is_same_kind and len(old.shape) == len(spec.shape)


def blocks_of(
    model: ModelLike,
    schema: Schema,
    variables: Mapping[str, TensorInfo],
    earlier: Collection[str] = (),
) -> Blocks:
    """A built-in model's blocks, of those variables that have just the rows that it says."""
    if not isinstance(model, ColumnModel):
        return {}
    shapes = {name: variable.shape for name, variable in variables.items()}
    return {
        name: own
        for name, own in model.row_blocks(schema, shapes, earlier).items()
        if name in shapes and sum(block.rows for block in own) in (0, shapes[name][0])
    }


def _spans(blocks: Sequence[Block]) -> Iterator[tuple[Block, range]]:
    starts = itertools.accumulate((block.rows for block in blocks), initial=0)
    for block, start in zip(blocks, starts, strict=False):
        yield block, range(start, start + block.rows)
