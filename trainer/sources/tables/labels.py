"""A table's labels and weights: whether a label names classes, and each row's values."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer.errors import DataError
from trainer.schema import Column
from trainer.sources.tables import cells
from trainer.sources.tables.statistics import NumberStats
from trainer.sources.tables.table_file import CellBlock
from trainer.sources.tables.values import ColumnValues
from trainer.sources.tensor_files import MAX_CLASSES

# A label of whole numbers with more values than this is taken for a quantity.
_MOST_NUMBERED_CLASSES = 20


class Spelling(NamedTuple):
    """A label as it is written, and in the `plain` form that all spellings of a number share."""

    written: str
    plain: str


def _spellings(given: ColumnValues) -> tuple[list[Spelling], np.ndarray]:
    """Returns the distinct labels, with "" for none, and each row's index among them."""
    words, codes = cells.distinct_text(given.scalars(), given.missing)
    numbers, _ = cells.numbers(words, given.decimal_mark(), given.missing)
    spellings = []
    for word, number in zip(words.to_pylist(), numbers.tolist(), strict=True):
        plain = word = word.removesuffix(".") or word
        if np.isfinite(number):
            plain = str(int(number)) if number.is_integer() else repr(number)
        # Only digits tell two equal numbers apart, as in 1.1 and 1.10.
        spellings.append(Spelling(word if re.fullmatch(r"-?\d+(\.\d+)?", word) else plain, plain))
    return spellings, codes


class LabelStats:
    """Finds out whether a label has classes, and which. `task` is TableSource.task."""

    def __init__(self, column: Column, task: str | None) -> None:
        self.column, self._task = column, task
        self._numbers = NumberStats(column)
        # None once there are too many values for classes.
        self._counts: collections.Counter[Spelling] | None = collections.Counter()
        self._files: dict[Spelling, set[str]] = collections.defaultdict(set)

    @property
    def may_have_classes(self) -> bool:
        if self._counts is None or self._task == "regression":
            return False
        if self._task or self._numbers.strays:
            return True
        return len({each.plain for each in self._counts}) <= _MOST_NUMBERED_CLASSES

    def add(self, block: CellBlock, used: np.ndarray) -> np.ndarray:
        """Returns which rows have a label. Those that are not `used` still add their classes."""
        self._numbers.add(block, used)
        if self._task == "regression" or self._counts is None:
            return np.isfinite(ColumnValues(block, self.column).numbers())
        names, codes = _spellings(ColumnValues(block, self.column))
        for name, count in zip(names, np.bincount(codes).tolist(), strict=True):
            self._counts[name] += count
            self._files[name].add(block.file.path)
        del self._counts[Spelling("", "")]
        if len(self._counts) > MAX_CLASSES:
            if self._task or self._numbers.strays > self._numbers.count:
                raise DataError(
                    f"The label {self.column.name!r} has over {MAX_CLASSES:,} different values. "
                    "Check that it is the label: set TableSource.label, or LABEL in tabular.gin."
                )
            self._counts = None
        return np.array([name.plain != "" for name in names])[codes]

    def result(self) -> tuple[Column, tuple[str, ...] | None]:
        """Returns the label's column, and its classes unless it is a quantity."""
        found = collections.Counter(self._counts)
        numbers, name = self._numbers, self.column.name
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
        if not numbers.strays:
            with contextlib.suppress(ValueError):
                ordered = sorted(ordered, key=float)
        return self.column, tuple(ordered)


def encode(given: ColumnValues, classes: Sequence[str] | None) -> np.ndarray:
    """Returns each row's quantity or class number as a float, and NaN for a row with no label."""
    if classes is None:
        return given.numbers()
    # Case is ignored, unless it tells two classes apart.
    folded = collections.Counter(name.casefold() for name in classes)
    ids = {n.casefold(): float(i) for i, n in enumerate(classes) if folded[n.casefold()] == 1}
    ids[""] = np.nan
    ids |= {name: float(index) for index, name in enumerate(classes)}

    def id_of(name: Spelling) -> float:
        forms = (name.written, name.plain, name.plain.casefold())
        return next((ids[form] for form in forms if form in ids), -1.0)

    names, codes = _spellings(given)
    encoded = np.array([id_of(name) for name in names])[codes]
    if (encoded < 0).any():
        row = int((encoded < 0).argmax())
        raise DataError(
            f"{given.block.place(row)}, has the label {names[codes[row]].written!r}, which is none "
            f"of the training classes {list(classes[:20])}. Correct it, or add it to "
            "TableSource.missing to skip such rows. Only a new run can learn another class."
        )
    return encoded


def weights(given: ColumnValues, labelled: np.ndarray) -> np.ndarray:
    """Returns each row's weight. Only those of `labelled` rows must be valid."""
    numbers = given.numbers()
    unusable = labelled & ~(np.isfinite(numbers) & (numbers >= 0))
    if unusable.any():
        row = int(unusable.argmax())
        raise DataError(
            f"{given.block.place(row)}, has the weight {given.written[row].as_py()!r} in column "
            f"{given.column.name!r}. A weight is a number, 0 or more."
        )
    return numbers
