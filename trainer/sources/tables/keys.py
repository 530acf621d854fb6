"""Reads a column of a file as the keys of a keyed table."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.errors import DataError, suggestion
from trainer.features import encoding
from trainer.schema import KeyForm
from trainer.sources.files import WHOLE, File
from trainer.sources.tables import cells, lists, values
from trainer.sources.tables.scanning import open_table
from trainer.sources.tables.settings import plain_name
from trainer.sources.tables.table_file import CellBlock, Hints


def read_columns(
    files: Sequence[File], names: Sequence[str]
) -> Iterator[tuple[CellBlock, list[pa.Array]]]:
    """Yields each block of some tables, with its cells in the named columns."""
    for file in files:
        opened = open_table(file, Hints({}, list(names)))
        found = list(opened.unique_names)
        loose = {plain_name(name): index for index, name in enumerate(found)}
        for name in names:
            if plain_name(name) not in loose:
                raise DataError(
                    f"{file.path} has no column {name!r}. It has {', '.join(found[:50])}."
                    + suggestion(name, found)
                )
        indices = [found.index(n) if n in found else loose[plain_name(n)] for n in names]
        for block in opened.blocks(WHOLE, None):
            yield block, [block.columns[index] for index in indices]


def keys_of(block: CellBlock, written: pa.Array, form: KeyForm) -> np.ndarray:
    """The key that training would make of each cell. An empty one gives the missing key."""
    if pa.types.is_list(written.type):
        raise DataError(f"{block.file.path} has lists for keys. Give one key a row.")
    words = cells.text(written, ())
    if form.kind == "string" and pa.types.is_string(written.type):
        words = pc.fill_null(written, "")
    if form.kind in ("cell", "string"):
        return values.fingerprints(words, form.revision) + encoding.MISSING_KEY
    numbers = pc.if_else(pc.equal(words, ""), None, words)
    try:
        if form.kind == "number":
            floats = numbers.cast(pa.float32()).to_numpy(zero_copy_only=False)
            return encoding.number_keys(floats) + encoding.MISSING_KEY
        return np.asarray(pc.fill_null(numbers.cast(pa.int64()), encoding.MISSING_KEY))
    except pa.ArrowInvalid as error:
        raise DataError(
            f"The table's keys are {form.kind}s, and {block.file.path} has another: {error}."
        ) from None


def vectors_of(
    block: CellBlock, written: pa.Array, width: int, may_lack_last: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The cells as vectors of a width, and which rows have one. A last entry that lacks is 0."""
    vectors, strays, misfits = lists.as_matrix(written, width, ())
    if misfits.any() and may_lack_last:
        vectors, strays, misfits = lists.as_matrix(written, width - 1, ())
    is_given = ~np.isnan(vectors).all(1)
    with np.errstate(over="ignore"):
        vectors = np.pad(vectors, [(0, 0), (0, width - vectors.shape[1])]).astype(np.float32)
    is_wrong = misfits | strays | (is_given & ~np.isfinite(vectors).all(1))
    if is_wrong.any():
        sizes = f"{width - 1} or {width}" if may_lack_last else f"{width}"
        raise DataError(
            f"{block.place(int(is_wrong.argmax()))}, has no vector of {sizes} finite numbers. "
            "Correct it, or give the model's table the width of the vectors."
        )
    return vectors, is_given
