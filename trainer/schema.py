"""What the rows of a data set look like. Computed once a run and stored with it."""

import dataclasses
from collections.abc import Mapping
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
class Column:
    """A table's column, and how its cells become features.

    A "number" or a "date" (days since 1970) becomes `(x - mean) / scale`, and a bucket: one more
    than the count of `boundaries` up to x. A "category", or each value of a "list", becomes one
    more than its place in `vocabulary`, or else one of the `hash_buckets` ids after those. All of
    these are 0 for a missing value. An "id" is kept when it is below `limit`, and otherwise becomes
    `limit`. The "label" and a column to "ignore" give no feature.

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
        return [column for column in self.columns if column.type not in ("label", "ignore")]

    @property
    def label(self) -> Column:
        return next(column for column in self.columns if column.type == "label")


_RAW = {
    "number": Feature(dtype="float32"),
    "date": Feature(dtype="float32"),
    "category": Feature(dtype="string"),
    "list": Feature(dtype="string", shape=(None,)),
    "id": Feature(dtype="int64"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schema:
    """The features and label of a source. `classes` names the classes of an integer label."""

    features: Mapping[str, Feature]
    label: Feature | None = None
    classes: tuple[str, ...] | None = None
    table: Table | None = None

    @property
    def task(self) -> str | None:
        """One of "binary", "multiclass" and "regression", or None when the label does not tell."""
        if self.label is None or self.label.shape:
            return None
        if self.classes:
            return "binary" if len(self.classes) == 2 else "multiclass"
        return "regression" if self.label.dtype.startswith("float") else None

    @property
    def label_name(self) -> str | None:
        return self.table.label.name if self.table else None

    def raw_features(self) -> dict[str, Feature]:
        """What a served model takes.

        In a table, NaN, "" and an id of -1 are missing values, and lists are padded with "" and
        have no length beside them.
        """
        if self.table is None:
            return dict(self.features)
        return {column.name: _RAW[column.type] for column in self.table.inputs}

    def encode(self, raw: Mapping[str, Any]) -> dict[str, Any]:
        """Turns tensors of raw features into those that training saw, with stateless ops."""
        if self.table is None:
            return dict(raw)
        from trainer.encoding import encode_tensors

        return encode_tensors(self.table, raw)

    def to_json(self) -> dict[str, Any]:
        return _to_json(self)

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Schema":
        label, classes, table = (value.get(key) for key in ("label", "classes", "table"))
        if table:
            columns = [Column(**_with_tuples(column)) for column in table["columns"]]
            table = Table(**_with_tuples({**table, "columns": columns}))
        return cls(
            features={name: Feature(**_with_tuples(f)) for name, f in value["features"].items()},
            label=label and Feature(**_with_tuples(label)),
            classes=classes and tuple(classes),
            table=table,
        )


def _to_json(value: Any) -> Any:
    """Fields at their defaults are left out, so adding a field changes no stored schema."""
    if dataclasses.is_dataclass(value):
        fields = [(field, getattr(value, field.name)) for field in dataclasses.fields(value)]
        return {field.name: _to_json(item) for field, item in fields if item != field.default}
    if isinstance(value, Mapping):
        return {key: _to_json(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        nested = value and dataclasses.is_dataclass(value[0])
        return [_to_json(item) for item in value] if nested else list(value)
    return value


def _with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(item) if isinstance(item, list) else item for key, item in fields.items()}
