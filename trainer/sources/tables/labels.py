"""A table's labels and weights: whether a label names classes, and each row's values."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer.errors import DataError
from trainer.schema import Column, Table
from trainer.sources.cached import MAX_CLASSES
from trainer.sources.tables import cells, values
from trainer.sources.tables.reading import CellBlock
from trainer.sources.tables.survey import Numbers

# A label of whole numbers with more values than this is taken for a quantity.
_MOST_NUMBERED_CLASSES = 20


class Spelling(NamedTuple):
    """A label as it is written, and in the `plain` form that all spellings of a number share."""

    written: str
    plain: str


def spellings(
    block: CellBlock, place: int, column: Column, table: Table
) -> tuple[list[Spelling], np.ndarray]:
    """The distinct labels, with "" for none, and each row's place among them."""
    written, missing = values.single(block, place, column), table.marks(column)
    words, places = cells.distinct_text(written, missing)
    found, _ = cells.numbers(words, block.file.decimal(place, written, column), missing)
    spelled = []
    for word, number in zip(words.to_pylist(), found.tolist(), strict=True):
        word = word.removesuffix(".") or word
        plain = _spelled(number) if np.isfinite(number) else word
        # Only digits tell two equal numbers apart, as in 1.1 and 1.10.
        spelled.append(Spelling(word if re.fullmatch(r"-?\d+(\.\d+)?", word) else plain, plain))
    return spelled, places


class LabelSurvey:
    """`task` is "classification", "regression" or None."""

    def __init__(self, column: Column, table: Table, task: str | None) -> None:
        self._column, self._table, self._task = column, table, task
        self._numbers = Numbers(column, table)
        self._counts: collections.Counter[Spelling] | None = collections.Counter()
        self._files: dict[Spelling, set[str]] = collections.defaultdict(set)

    @property
    def may_have_classes(self) -> bool:
        counts, is_free = self._counts, not (self._task or self._numbers.strays)
        if counts is None or self._task == "regression":
            return False
        return not (is_free and len({each.plain for each in counts}) > _MOST_NUMBERED_CLASSES)

    def add(self, block: CellBlock, place: int, used: np.ndarray) -> np.ndarray:
        """Which rows have a label. Rows that are not `used` still count towards the classes."""
        self._numbers.add(block, place, used)
        if self._task == "regression" or self._counts is None:
            return np.isfinite(values.numbers(block, place, self._column, self._table))
        names, places = spellings(block, place, self._column, self._table)
        for name, count in zip(names, np.bincount(places).tolist(), strict=True):
            self._counts[name] += count
            self._files[name].add(block.file.path)
        del self._counts[Spelling("", "")]
        if len(self._counts) > MAX_CLASSES:
            if self._task or self._numbers.strays > self._numbers.count:
                raise DataError(
                    f"The label {self._column.name!r} has over {MAX_CLASSES:,} different values. "
                    "Check that it is the label: set TableSource.label, or LABEL in tabular.gin."
                )
            self._counts = None
        return np.array([name.plain != "" for name in names])[places]

    def result(self) -> tuple[Column, tuple[str, ...] | None]:
        """The label's column, and its classes unless it is a quantity."""
        found = collections.Counter(self._counts)
        numbers, name = self._numbers, self._column.name
        # Two files may write one number differently. In one file, they are different classes.
        uses = collections.Counter((e.plain, path) for e in found for path in self._files[e])
        apart = {plain for (plain, _), count in uses.items() if count > 1}
        counts: collections.Counter[str] = collections.Counter()
        for each, count in found.items():
            counts[each.written if each.plain in apart else each.plain] += count
        if numbers.stray and numbers.strays * 10 < numbers.count and not self._task:
            raise numbers.stray
        is_whole = all(word.lstrip("-").isdecimal() for word in counts)
        is_few = 0 < len(counts) <= (_MOST_NUMBERED_CLASSES if is_whole or apart else 2)
        if self._task == "regression" or not (self._task or numbers.strays or is_few):
            measured = numbers.result()
            return dataclasses.replace(measured, boundaries=()), None
        if len(counts) < 2 or (len(counts) > 50 and len(counts) > 0.9 * sum(counts.values())):
            fault = f"only the value {next(iter(counts))!r}" if len(counts) == 1 else "few repeats"
            raise DataError(
                f"The label {name!r} has {fault}, so there is nothing to learn. Check that it is "
                "the label: set TableSource.label, or LABEL in tabular.gin."
            )
        ordered = sorted(counts)
        with contextlib.suppress(ValueError):
            ordered = ordered if numbers.strays else sorted(ordered, key=float)
        return self._column, tuple(ordered)


def encode(
    block: CellBlock, place: int, column: Column, table: Table, classes: Sequence[str] | None
) -> np.ndarray:
    """Each row's quantity or class number as a float, and NaN for a row with no label."""
    if classes is None:
        return values.numbers(block, place, column, table)
    names, places = spellings(block, place, column, table)
    folded = collections.Counter(name.casefold() for name in classes)
    ids = {n.casefold(): float(i) for i, n in enumerate(classes) if folded[n.casefold()] == 1}
    ids.update({"": np.nan, **{name: float(index) for index, name in enumerate(classes)}})
    tried = ((*name, name.plain.casefold()) for name in names)
    found = np.array([next((ids[n] for n in each if n in ids), -1.0) for each in tried])[places]
    if (unknown := found < 0).any():
        row = int(unknown.argmax())
        raise DataError(
            f"{block.place(row)}, has the label {names[places[row]].written!r}, which is none of "
            f"the training classes {list(classes[:20])}. Correct it, or add it to "
            "TableSource.missing to skip such rows. Only a new run can learn another class."
        )
    return found


def weights(
    block: CellBlock, place: int | None, column: Column, table: Table, used: np.ndarray
) -> np.ndarray:
    if place is None:
        return np.ones(len(block))
    found = values.numbers(block, place, column, table)
    if (unusable := used & ~(np.isfinite(found) & (found >= 0))).any():
        row = int(unusable.argmax())
        raise DataError(
            f"{block.place(row)}, has the weight {block.columns[place][row].as_py()!r} in column "
            f"{column.name!r}. A weight is a number, 0 or more."
        )
    return found


def _spelled(number: float) -> str:
    return str(int(number)) if number.is_integer() else repr(number)
