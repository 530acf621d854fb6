"""Findings: what decoding some files finds besides their rows. They are kept with the rows."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import google_crc32c
import numpy as np

from trainer.base.hashing import scramble, stable_seed
from trainer.sources.chunks import Ragged
from trainer.sources.files import File, some

_log = logging.getLogger(__name__)

# What becomes of a record. Each has exactly one of these outcomes.
USED = "used"
HELD_OUT = "held out"
UNLABELLED = "skipped with no label"
TITLE = "skipped as a title"
REPEATED_HEADER = "skipped as a repeated header"
EMPTY = "skipped as empty"
REMARK = "skipped as a # remark"
CORRUPT = "skipped as corrupt"
ANSWERED, ANSWERED_EMPTY = "answered", "answered though empty"

# A value is an outlier if it is this many powers of two beyond all the others. A label or a weight
# scales the gradient itself, while a feature passes through the model.
_TARGET_GAP, _FEATURE_GAP = 14, 20
_USUAL_SHARE, _USUAL_WEIGHT_SHARE, _LEAST_VALUES = 0.9, 0.5, 5
# How `measure` is told that values are a label's or a weight's.
LABEL, WEIGHT = "the label ", "the weight "
_INFINITE = 2000  # the exponent that stands for infinity
_STORED_WARNINGS = "doubts"  # their key in caches and in runs


class Magnitude(NamedTuple):
    """The values of a column that have one exponent: how many, and the first and its place."""

    rows: int
    value: float
    place: str


@dataclasses.dataclass
class Findings:
    """The outcome of each record, and whatever looked wrong in the data."""

    outcomes: dict[str, int] = dataclasses.field(default_factory=dict)
    spanning: int = 0  # records that take several lines
    # For each key that some records lack, how many.
    absent: dict[str, int] = dataclasses.field(default_factory=dict)
    # Warnings about what looks wrong, by their subject, so that each is given once.
    warnings: dict[str, str] = dataclasses.field(default_factory=dict)
    # Columns that have values, and that the run does not train on though nobody left them out.
    unused: list[str] = dataclasses.field(default_factory=list)
    # By each file's stamp: a sum over its rows, whatever their order and the file's format.
    row_digests: dict[str, int] = dataclasses.field(default_factory=dict)
    # By what the values are, such as "the label 'y'", and then by exponent.
    magnitudes: dict[str, dict[str, Magnitude]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, notes: Mapping[str, object]) -> "Findings":
        """Returns the findings that were saved in a cache's notes."""
        saved = notes.get("findings")
        if not isinstance(saved, dict):
            return cls()
        fields = {name: value for name, value in saved.items() if name != _STORED_WARNINGS}
        return cls(**fields, warnings=saved.get(_STORED_WARNINGS, {}))

    def save_to(self, notes: dict[str, object]) -> None:
        saved = notes["findings"] = dict(vars(self))
        saved[_STORED_WARNINGS] = saved.pop("warnings")

    def count(self, outcome: str, records: int | np.integer = 1) -> None:
        if records:
            self.outcomes[outcome] = self.outcomes.get(outcome, 0) + int(records)

    def add_rows(self, file: File, hashes: np.ndarray) -> None:
        """Adds some rows' hashes to their file's digest."""
        total = self.row_digests.get(file.stamp, 0) + int(scramble(hashes, 1).sum())
        self.row_digests[file.stamp] = total % 2**64

    def add_unused(self, names: Iterable[str]) -> None:
        self.unused = list(dict.fromkeys([*self.unused, *names]))

    def measure(self, what: str, values: np.ndarray, place: Callable[[int], str]) -> None:
        """Notes how large each row's values are. `place` names a row."""
        if not values.size:
            return
        values = values.reshape(len(values), -1)
        sizes = np.fmax(np.fmax.reduce(values, 1), -np.fmin.reduce(values, 1).astype(np.float64))
        # NaN, and an infinite feature, may be a model's own mark for a missing value.
        rows = np.flatnonzero((sizes > 0) & (np.isfinite(sizes) | _is_target(what)))
        exponents = np.where(np.isinf(sizes[rows]), _INFINITE, np.frexp(sizes[rows])[1])
        seen, lowest = self.magnitudes.setdefault(what, {}), exponents.min(initial=0)
        counts = np.bincount(exponents - lowest)
        for exponent in np.flatnonzero(counts) + lowest:
            if str(exponent) not in seen:
                row = int(rows[np.argmax(exponents == exponent)])
                largest = values[row, np.nanargmax(np.abs(values[row].astype(np.float64)))]
                seen[str(exponent)] = Magnitude(0, float(largest), place(row))
            known = seen[str(exponent)]
            seen[str(exponent)] = known._replace(rows=known.rows + int(counts[exponent - lowest]))

    def largest_exponents(self) -> dict[str, int]:
        """Returns the highest exponent of each kind of value."""
        return {what: max(map(int, seen)) for what, seen in self.magnitudes.items() if seen}

    def find_outlier(self, earlier: Mapping[str, int]) -> str | None:
        """Describes a value far beyond the others, and the `largest_exponents` of earlier data."""
        for what, seen in self.magnitudes.items():
            ordered = sorted((int(exponent), Magnitude(*each)) for exponent, each in seen.items())
            share = _USUAL_WEIGHT_SHARE if what.startswith(WEIGHT) else _USUAL_SHARE
            # Tiny values, such as probabilities, make no ordinary one an outlier.
            reached = max(earlier.get(what, _usual_exponent(ordered, share)), 0)
            for exponent, (_, value, place) in ordered:
                if exponent - reached >= (_TARGET_GAP if _is_target(what) else _FEATURE_GAP):
                    return (
                        f"{place}, has {value:.10g} for {what}, whose usual values are below "
                        f"{2.0 ** min(reached, 1000):.3g}."
                    )
                reached = max(reached, exponent)
        return None

    def summary(self, files: Sequence[File]) -> str:
        """Returns a sentence that says what became of every record."""
        source = some([file.path for file in files], 1)
        order = sorted(self.outcomes, key=lambda outcome: (outcome != USED, outcome))
        outcomes = ", ".join(f"{self.outcomes[outcome]:,} {outcome}" for outcome in order)
        text = f"{source}: {sum(self.outcomes.values()):,} records: {outcomes}."
        return f"{text} {self.spanning:,} of them span several lines." if self.spanning else text

    def log(self, files: Sequence[File]) -> None:
        if self.outcomes:
            is_loss = UNLABELLED in self.outcomes or CORRUPT in self.outcomes
            _log.log(logging.WARNING if is_loss else logging.INFO, "%s", self.summary(files))
        for warning in self.warnings.values():
            _log.warning("%s", warning)


def row_hashes(name: str, values: np.ndarray | Ragged) -> np.ndarray:
    """Returns a hash of each row of one column. A row's own is the sum over its columns."""
    if isinstance(values, Ragged):
        sums = np.cumsum(np.append(np.uint64(0), row_hashes(name, values.values)), dtype=np.uint64)
        ends = np.cumsum(values.lengths)
        return np.asarray(sums[ends] - sums[ends - values.lengths])
    flat = np.ascontiguousarray(values).reshape(len(values), math.prod(values.shape[1:]))
    if flat.dtype == object:
        texts = (text.encode() if isinstance(text, str) else text for text in flat.flat)
        flat = np.fromiter(map(google_crc32c.value, texts), np.uint32).reshape(flat.shape)
    factors = scramble(np.arange(flat.shape[1], dtype=np.uint64), 1) | np.uint64(1)
    return scramble(flat.view(f"u{flat.itemsize}") @ factors, stable_seed(0, name))


def _is_target(what: str) -> bool:
    return what.startswith((LABEL, WEIGHT))


def _usual_exponent(ordered: Sequence[tuple[int, Magnitude]], share: float) -> int:
    """Returns the exponent that `share` of the values keep to. Of very few, all are usual."""
    counts = np.cumsum([0, *(each.rows for _, each in ordered)])
    if counts[-1] < _LEAST_VALUES:
        return max((exponent for exponent, _ in ordered if exponent < _INFINITE), default=0)
    usual = min(math.ceil(counts[-1] * share), counts[-1] - 1)
    return min(ordered[int(np.searchsorted(counts, usual)) - 1][0], _INFINITE - _FEATURE_GAP)
