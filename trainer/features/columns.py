"""Features, and the columns of a table that they come from."""

import dataclasses
import re
from collections.abc import Container, Mapping
from typing import Any

LENGTH_SUFFIX = "_length"
BUCKET_SUFFIX = "/bucket"
VALUE_SUFFIX = "/value"
WEIGHT_SUFFIX = "/weight"
# Of the rules by which a new column is read. See Column.
REVISION = 2
KEY_NAME = re.compile(r"(?i:(^|[\W_])(id|key|zip|code))$|[a-z]I[dD]$")


def output_name(label: str | None, name: str) -> str:
    """With a dict of labels, each one's outputs and metrics come under its own name."""
    return name if label is None else f"{label}/{name}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Feature:
    """One row's worth of a feature or label, as the model receives it.

    `dtype` is a NumPy name, or "string". A `shape` that starts with None is a variable-length
    sequence: it comes padded with zeros, beside an int32 feature named `<name>_length`.
    A feature with a `cardinality` holds ids from 0 up to, and not including, that number.
    One that `is_optional` is 0 or "" in a record that lacks it. One that `is_key` is for
    `context.embedding`, and has the least int64 for a missing value and as padding.
    """

    dtype: str
    shape: tuple[int | None, ...] = ()
    cardinality: int | None = None
    is_optional: bool = dataclasses.field(default=False, repr=False)
    is_key: bool = dataclasses.field(default=False, repr=False)

    @property
    def is_sequence(self) -> bool:
        return self.shape[:1] == (None,)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Label:
    """One label. `classes` names the classes of an integer one."""

    feature: Feature
    classes: tuple[str, ...] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Column:
    """A table's column, and how its cells become features.

    A "number" or a "date" (days since 1970) becomes `(x - mean) / scale`, and a bucket: one more
    than the count of `boundaries` up to x. A "category", or each value of a "list", becomes one
    more than its place in `vocabulary`, or else one of the `hash_buckets` ids after those. All of
    these are 0 for a missing value. An "id" is kept when it is below `limit`, and otherwise becomes
    `limit`. A "raw" number stays as it is, or is 0 when missing. A "vector" is `size` numbers, all
    scaled alike. A "label", the rows' "weight" and a column to "ignore" give no feature.
    """

    name: str
    type: str
    # How cells are written: a date's pattern, a list's separator, or a number's decimal mark.
    format: str = ""
    mean: float = 0.0
    scale: float = 1.0
    boundaries: tuple[float, ...] = ()
    vocabulary: tuple[str, ...] = ()
    hash_buckets: int = 0
    limit: int = 0
    size: int = 0
    # A whole number may be a name. So it also gives a key or, unless each value has a bucket to
    # itself, an id as a category does.
    is_whole: bool = False
    # An export takes these numbers as text, because float32 would merge some of them.
    is_text: bool = False
    # It gives keys, and has no vocabulary. The first part had `size` different values.
    is_key: bool = False
    # The share of the training data's values that are not in the vocabulary.
    rare: float = 0.0
    # A list's values are like "a:0.3". The weights become a feature, divided by `scale`.
    has_weights: bool = False
    # A list is written like [a, b], so that [a] is a list too.
    is_bracketed: bool = False
    # A list stands for a sparse vector, and its values are the indices.
    is_sparse: bool = False
    # The values of a keyed column that has few, by which to notice another spelling of one.
    spellings: tuple[str, ...] = ()
    # Usual marks for a missing value that this column has as values, as NA is among countries.
    not_missing: tuple[str, ...] = ()
    # Its marks for a missing value, where they are not the table's.
    missing: tuple[str, ...] | None = None
    # Some training files lack it, so any file may.
    is_optional: bool = False
    # The type that TableSource.types gave it, if any.
    set_as: str = ""
    # Why it is ignored.
    reason: str = ""
    # At 1, brackets belong to a list's values, and long texts have short fingerprints. A stored
    # column keeps its revision, or its trained values would become unseen ones.
    revision: int = 1

    def features(self) -> dict[str, Feature]:
        if self.is_key:
            word = Feature(dtype="int64", is_key=True)
        else:
            word = Feature(dtype="int32", cardinality=1 + len(self.vocabulary) + self.hash_buckets)
        if self.type in ("number", "date"):
            bucket = Feature(dtype="int32", cardinality=len(self.boundaries) + 2)
            found = {self.name: Feature(dtype="float32"), self.name + BUCKET_SUFFIX: bucket}
            name = words_name(self)
            return {**found, name: word} if name else found
        if self.type in ("raw", "vector"):
            return {self.name: raw_feature(self)}
        if self.type == "category":
            return {self.name: word}
        if self.type == "list":
            found = _sequence(self.name, word)
            if self.has_weights:
                found |= _sequence(self.name + WEIGHT_SUFFIX, Feature(dtype="float32"))
            return found
        if self.type == "id":
            return {self.name: Feature(dtype="int32", cardinality=self.limit + 1)}
        return {}


def _sequence(name: str, step: Feature) -> dict[str, Feature]:
    steps = dataclasses.replace(step, shape=(None,))
    return {name: steps, name + LENGTH_SUFFIX: Feature(dtype="int32")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    """The training table: its columns in file order, its rows, and its marks for a missing value.

    `options` holds the settings for reading files that the user gave, such as `encoding`, and
    `dialect` what the first files showed of their `separator` and `quoting`. The last `folders`
    columns have no position: they come from folders' names, from an index, or from other files than
    the first. `revision` is that of the rules that described the table, so that a built-in model
    keeps its shape for an earlier run. `limits` are the settings that sized its vocabularies.
    """

    columns: tuple[Column, ...]
    rows: int
    has_header: bool
    missing: tuple[str, ...]
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    folders: int = 0
    revision: int = 1
    dialect: Mapping[str, str] = dataclasses.field(default_factory=dict)
    limits: Mapping[str, int | None] | None = None

    def marks(self, column: Column) -> tuple[str, ...]:
        """The cells that stand for a missing value in a column, besides an empty one."""
        return self.missing if column.missing is None else column.missing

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


def task_of(label: Label) -> str | None:
    """One of "binary", "multiclass" and "regression", or None when it does not tell."""
    if label.feature.shape:
        return None
    if label.classes:
        return "binary" if len(label.classes) == 2 else "multiclass"
    return "regression" if label.feature.dtype.startswith("float") else None


def is_named(label: Label) -> bool:
    """Whether its classes are anything but the numbers from 0."""
    return any(name != str(index) for index, name in enumerate(label.classes or ()))


def words_name(column: Column) -> str | None:
    """The feature that says which value a cell has, as an id or as a key, if there is one."""
    if column.type in ("category", "list"):
        return column.name
    return column.name + VALUE_SUFFIX if column.hash_buckets or column.is_key else None


def ids_name(column: Column) -> str | None:
    """The feature that its vocabulary gives, if it has one."""
    return None if column.is_key else words_name(column)


def raw_feature(column: Column) -> Feature:
    """What a served model takes."""
    if column.type == "list":
        return Feature(dtype="string", shape=(None,))
    if column.type == "category" or column.is_text:
        return Feature(dtype="string")
    dtype = "int64" if column.type == "id" else "float32"
    return Feature(dtype=dtype, shape=(column.size,) * (column.type == "vector"))


def positioned(table: Table) -> tuple[Column, ...]:
    return table.columns[: len(table.columns) - table.folders]
