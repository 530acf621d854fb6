"""Features, and the columns of a table that they come from."""

import dataclasses
from collections.abc import Container, Mapping
from typing import Any

LENGTH_SUFFIX = "_length"
BUCKET_SUFFIX = "/bucket"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Feature:
    """One row's worth of a feature or label, as the model receives it.

    `dtype` is a NumPy name, or "string". A `shape` that starts with None is a variable-length
    sequence: it comes padded with zeros, beside an int32 feature named `<name>_length`.
    A feature with a `cardinality` holds ids from 0 up to, and not including, that number.
    """

    dtype: str
    shape: tuple[int | None, ...] = ()
    cardinality: int | None = None

    @property
    def is_sequence(self) -> bool:
        return self.shape[:1] == (None,)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Label:
    """One label. `classes` names the classes of an integer one."""

    feature: Feature
    classes: tuple[str, ...] | None = None

    @property
    def is_named(self) -> bool:
        """Whether its classes are anything but the numbers from 0."""
        return any(name != str(index) for index, name in enumerate(self.classes or ()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Column:
    """A table's column, and how its cells become features.

    A "number" or a "date" (days since 1970) becomes `(x - mean) / scale`, and a bucket: one more
    than the count of `boundaries` up to x. A "category", or each value of a "list", becomes one
    more than its place in `vocabulary`, or else one of the `hash_buckets` ids after those. All of
    these are 0 for a missing value. An "id" is kept when it is below `limit`, and otherwise becomes
    `limit`. A "raw" number stays as it is, or is 0 when missing. A "label", the rows' "weight" and
    a column to "ignore" give no feature.

    `format` is how cells are written: a date's pattern or a list's separator.
    """

    name: str
    type: str
    format: str = ""
    mean: float = 0.0
    scale: float = 1.0
    boundaries: tuple[float, ...] = ()
    vocabulary: tuple[str, ...] = ()
    hash_buckets: int = 0
    limit: int = 0

    def features(self) -> dict[str, Feature]:
        if self.type in ("number", "date"):
            bucket = Feature(dtype="int32", cardinality=len(self.boundaries) + 2)
            return {self.name: Feature(dtype="float32"), self.name + BUCKET_SUFFIX: bucket}
        if self.type == "raw":
            return {self.name: Feature(dtype="float32")}
        ids = 1 + len(self.vocabulary) + self.hash_buckets
        if self.type == "category":
            return {self.name: Feature(dtype="int32", cardinality=ids)}
        if self.type == "list":
            return {
                self.name: Feature(dtype="int32", shape=(None,), cardinality=ids),
                self.name + LENGTH_SUFFIX: Feature(dtype="int32"),
            }
        if self.type == "id":
            return {self.name: Feature(dtype="int32", cardinality=self.limit + 1)}
        return {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    """The training table: its columns in file order, its rows, and its marks for a missing value.

    `options` holds the settings for reading files that the user gave, such as `encoding`.
    """

    columns: tuple[Column, ...]
    rows: int
    has_header: bool
    missing: tuple[str, ...]
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def inputs(self) -> list[Column]:
        return [c for c in self.columns if c.type not in ("label", "weight", "ignore")]

    @property
    def labels(self) -> list[Column]:
        return [column for column in self.columns if column.type == "label"]

    @property
    def weight(self) -> Column | None:
        return next((column for column in self.columns if column.type == "weight"), None)

    @property
    def label(self) -> Column:
        return self.labels[0]

    def ignoring(self, names: Container[str]) -> "Table":
        kept = (Column(name=c.name, type="ignore") if c.name in names else c for c in self.columns)
        return dataclasses.replace(self, columns=tuple(kept))
