"""Writes a changed model's checkpoint from an old one, a slice at a time."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from trainer.checkpoints import bundle, contents
from trainer.checkpoints.bundle import Entry, Slice
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Chain
from trainer.checkpoints.reading import ChainReader
from trainer.optimizers import Slot
from trainer.variables.carrying import Carry, Carrying, Stretch
from trainer.variables.initial import FirstValues, first_vectors, keyed_entries


def write_changed(
    catalog: Catalog,
    chain: Chain,
    carrying: Carrying,
    *,
    slots: Mapping[str, Sequence[Slot]],
    seed: int,
    notes: Sequence[Entry],
) -> None:
    """Publishes it in a catalog, at the chain's position. `slots` are each trained variable's."""
    reader = ChainReader(chain)
    fixed = [carry for carry in carrying.carries if not carry.spec.keying]
    unfilled = [p for carry in fixed for p in carry.spec.slices() if not _is_filled(carry, p)]
    with bundle.draft(catalog.folder) as draft:
        with FirstValues(carrying.inventory, seed, unfilled) as first:
            for carry in fixed:
                draft.add(_fixed_entries(reader, carry, slots.get(carry.spec.name, ()), first))
        for carry in carrying.carries:
            if carry.spec.keying and carry.stretches:
                draft.add(_keyed_entries(reader, carry, slots.get(carry.spec.name, ())))
            elif carry.spec.keying:
                draft.add(keyed_entries(carry.spec, None))
        counters = (t for name, t in reader.tensors.items() if name.startswith(contents.OPTIMIZER))
        draft.add((counter.whole(), reader.get(counter.name)) for counter in counters)
        draft.add(notes)
        catalog.publish(draft, chain.position, keep=1)


def _fixed_entries(
    reader: ChainReader, carry: Carry, slots: Sequence[Slot], first: FirstValues
) -> Iterator[Entry]:
    for piece in carry.spec.slices():
        if _is_filled(carry, piece):
            values = np.empty(piece.shape, piece.tensor.dtype.as_numpy_dtype)
        else:
            values = np.array(first.of(piece))
        for zeros in carry.zeros:
            values[_within(piece, zeros)] = 0
        yield from _with_slots(reader, carry, piece, values, slots)


def _keyed_entries(reader: ChainReader, carry: Carry, slots: Sequence[Slot]) -> Iterator[Entry]:
    """The keys stay, in their order. Only the vectors may have another width."""
    spec, old = carry.spec, carry.stretches[0].source.name
    source = reader.tensors[old]
    table = spec.with_rows(source.shape[0])
    whole = Carry(spec, [Stretch(table.whole().rows, source)], keeps_last=carry.keeps_last)
    for piece in table.slices():
        rows = Slice(contents.keyed_column(spec.name, contents.KEYS, table.shape[0]), piece.rows)
        keys = reader.read(rows.named(old + contents.KEYS))
        yield rows, keys
        yield rows.named(spec.name + contents.LAST_STEPS), reader.last_steps(old, piece.rows)
        values = np.empty(piece.shape, np.float32)
        if not _is_filled(whole, piece):
            values = first_vectors(spec, keys)
        yield from _with_slots(reader, whole, piece, values, slots)
    yield bundle.integers(spec.name + contents.CANDIDATES, reader.candidates(old))
    yield bundle.integers(contents.ADDED + spec.name, reader.get(contents.ADDED + old))


def _with_slots(
    reader: ChainReader, carry: Carry, piece: Slice, values: np.ndarray, slots: Sequence[Slot]
) -> Iterator[Entry]:
    """Lays the old weights over some values, and does the same for each slot that they all have."""
    yield piece, _overlaid(reader, carry, piece, values, Slot("", 0.0))
    for slot in slots if carry.stretches else ():
        wanted = [contents.slot_of(each.source.whole(), slot).tensor for each in carry.stretches]
        if all(_has(reader, tensor) for tensor in wanted):
            own = contents.slot_of(piece, slot)
            filled = np.full(own.shape, slot.first, values.dtype)
            yield own, _overlaid(reader, carry, piece, filled, slot)


def _overlaid(
    reader: ChainReader, carry: Carry, piece: Slice, values: np.ndarray, slot: Slot
) -> np.ndarray:
    for rows, source, start in carry.stretches:
        inside = _within(piece, rows)
        first = start + piece.rows.start + inside.start - rows.start
        wanted = contents.slot_of(
            Slice(source, range(first, first + inside.stop - inside.start)), slot
        )
        if not source.shape:
            return reader.read(wanted)
        for part in wanted.tensor.slices(wanted.rows):
            offset = inside.start + part.rows.start - first
            target = values[offset : offset + len(part.rows)]
            _copy(reader.read(part, slot.first), target, keeps_last=carry.keeps_last)
    return values


def _copy(old: np.ndarray, new: np.ndarray, *, keeps_last: bool) -> None:
    """Copies the entries that rows of two shapes have in common."""
    if keeps_last and old.ndim > 1:
        new[:, -1] = old[:, -1]
        old, new = old[:, :-1], new[:, :-1]
    shared = tuple(slice(min(sizes)) for sizes in zip(old.shape, new.shape, strict=True))
    new[shared] = old[shared]


def _has(reader: ChainReader, tensor: bundle.TensorInfo) -> bool:
    saved = reader.tensors.get(tensor.name)
    return saved is not None and saved.shape[1:] == tensor.shape[1:]


def _within(piece: Slice, rows: range) -> slice:
    """Where a piece has some of its tensor's rows."""
    start = min(max(rows.start - piece.rows.start, 0), len(piece.rows))
    return slice(start, max(min(rows.stop - piece.rows.start, len(piece.rows)), start))


def _is_filled(carry: Carry, piece: Slice) -> bool:
    """Whether old values are all that a piece has."""
    insides = [_within(piece, each.rows) for each in carry.stretches]
    is_as_wide = all(each.source.shape[1:] == piece.shape[1:] for each in carry.stretches)
    covered = sum(inside.stop - inside.start for inside in insides)
    return bool(insides) and is_as_wide and covered == len(piece.rows)
