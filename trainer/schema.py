"""The schema: what the rows of a data set look like. It is inferred once, and stored with the run.

Features and labels are what a model receives. For a table, the schema also has the columns that
they come from, and all that is needed to encode those columns again.
"""

import dataclasses
import re
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple, cast

LENGTH_SUFFIX = "_length"
BUCKET_SUFFIX = "/bucket"
VALUE_SUFFIX = "/value"
WEIGHT_SUFFIX = "/weight"
# The version of the rules by which a new column is read. See `Column.revision`.
REVISION = 2
# Names such as user_id and zip, whose numbers are identifiers and not quantities.
KEY_NAME = re.compile(r"(?i:(^|[\W_])(id|key|zip|code))$|[a-z]I[dD]$")

# A column's name or position, as a setting gives it.
Key = str | int


def output_name(label: str | None, name: str) -> str:
    """Returns the name of an output or a metric: `LABEL/NAME` if labels come as a dict."""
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

    @property
    def step_shape(self) -> tuple[int, ...]:
        """The shape of one step of a sequence, or the whole shape of any other feature."""
        return cast(tuple[int, ...], self.shape[1:] if self.is_sequence else self.shape)


def with_lengths(features: Mapping[str, Feature]) -> dict[str, Feature]:
    """Returns these features, followed by the length of each one that is a sequence."""
    sequences = [name for name, feature in features.items() if feature.is_sequence]
    return {**features, **{name + LENGTH_SUFFIX: Feature(dtype="int32") for name in sequences}}


def without_lengths(features: Mapping[str, Feature]) -> dict[str, Feature]:
    """Returns these features without the lengths of their sequences."""
    lengths = {name + LENGTH_SUFFIX for name, feature in features.items() if feature.is_sequence}
    return {name: feature for name, feature in features.items() if name not in lengths}


class KeyForm(NamedTuple):
    """What a keyed table's keys are made of, and the `revision` of the rules for hashing text.

    The `kind` is "cell" for a table's text, "number" for its numbers, and for any other data
    "string" or "integer".
    """

    kind: str
    revision: int = REVISION


@dataclasses.dataclass(frozen=True, kw_only=True)
class Label:
    """One label. If it is an integer, `classes` names its classes."""

    feature: Feature
    classes: tuple[str, ...] | None = None

    @property
    def task(self) -> str | None:
        """One of "binary", "multiclass" and "regression", or None if the label does not tell."""
        if self.feature.shape:
            return None
        if self.classes:
            return "binary" if len(self.classes) == 2 else "multiclass"
        return "regression" if self.feature.dtype.startswith("float") else None

    @property
    def has_named_classes(self) -> bool:
        """Whether its classes are anything but the numbers from 0."""
        return any(name != str(index) for index, name in enumerate(self.classes or ()))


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

    @property
    def is_unexplained(self) -> bool:
        """Whether it is ignored for no stored reason, though the settings may have named it."""
        return self.type == "ignore" and self.revision == 1

    @property
    def value_name(self) -> str | None:
        """The name of the feature that identifies a cell's value, by id or by key, if any."""
        if self.type in ("category", "list"):
            return self.name
        return self.name + VALUE_SUFFIX if self.hash_buckets or self.is_key else None

    @property
    def ids_name(self) -> str | None:
        """The name of the feature that its vocabulary gives, if it has one."""
        return None if self.is_key else self.value_name

    @property
    def raw_feature(self) -> Feature:
        """The input of an exported model that takes this column."""
        if self.type == "list":
            return Feature(dtype="string", shape=(None,))
        if self.type == "category" or self.is_text:
            return Feature(dtype="string")
        if self.type == "vector":
            return Feature(dtype="float32", shape=(self.size,))
        return Feature(dtype="int64" if self.type == "id" else "float32")

    def features(self) -> dict[str, Feature]:
        """Returns the features that this column gives a model, by name."""
        if self.is_key:
            value = Feature(dtype="int64", is_key=True)
        else:
            value = Feature(dtype="int32", cardinality=1 + len(self.vocabulary) + self.hash_buckets)
        features = {}
        if self.type in ("number", "date"):
            bucket = Feature(dtype="int32", cardinality=len(self.boundaries) + 2)
            features = {self.name: Feature(dtype="float32"), self.name + BUCKET_SUFFIX: bucket}
            if self.value_name:
                features[self.name + VALUE_SUFFIX] = value
        elif self.type in ("raw", "vector"):
            features = {self.name: self.raw_feature}
        elif self.type == "category":
            features = {self.name: value}
        elif self.type == "list":
            features = with_lengths({self.name: dataclasses.replace(value, shape=(None,))})
            if self.has_weights:
                weights = Feature(dtype="float32", shape=(None,))
                features |= with_lengths({self.name + WEIGHT_SUFFIX: weights})
        elif self.type == "id":
            features = {self.name: Feature(dtype="int32", cardinality=self.limit + 1)}
        return features


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    """The training table: its columns in file order, its rows, and its marks for a missing value.

    `options` holds the settings for reading files that the user gave, such as `encoding`, and
    `dialect` what the first files showed of their `separator` and `quoting`. The last `folders`
    columns have no position: they come from folders' names, from an index, or from other files than
    the first. `revision` is that of the rules that described the table, so that a built-in model
    keeps its shape for an earlier run. `limits` are the settings that sized its vocabularies.
    Once its columns have changed, `began_with` counts its first inputs and its first ids, by which
    a built-in model sized its parts.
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
    began_with: tuple[int, int] | None = None

    def marks(self, column: Column) -> tuple[str, ...]:
        """Returns the cells that mean a missing value in a column, besides an empty one."""
        return self.missing if column.missing is None else column.missing

    @property
    def inputs(self) -> list[Column]:
        """The columns that give features."""
        return [c for c in self.columns if c.type not in ("label", "weight", "ignore")]

    @property
    def labels(self) -> list[Column]:
        return [column for column in self.columns if column.type == "label"]

    @property
    def weight(self) -> Column | None:
        return next((column for column in self.columns if column.type == "weight"), None)

    @property
    def positioned(self) -> tuple[Column, ...]:
        """The columns that have a position in the first file."""
        return self.columns[: len(self.columns) - self.folders]

    def first_counts(self) -> tuple[int, int]:
        """How many inputs the run began with, and how many of them identified something."""
        inputs = self.inputs
        ids = sum(c.type in ("category", "list", "id") or c.is_whole for c in inputs)
        return self.began_with or (len(inputs), ids)

    def with_columns(self, given: Sequence[Column]) -> "Table":
        """Returns this table with these columns in place of their namesakes, or else at its end."""
        columns = {column.name: column for column in (*self.columns, *given)}
        folders = self.folders + len(columns) - len(self.columns)
        return dataclasses.replace(self, columns=tuple(columns.values()), folders=folders)

    def ignoring(self, names: Container[str]) -> "Table":
        """Returns this table with the named columns ignored."""
        kept = (Column(name=c.name, type="ignore") if c.name in names else c for c in self.columns)
        return dataclasses.replace(self, columns=tuple(kept))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schema:
    """The features and labels of a source.

    A single label is `label`, and `classes` names its classes if it is an integer. When labels come
    as a dict, `labels` describes each, and `label` is None. `revision` is the version of the rules
    for hashing the text that a model gives to `context.embedding`: see `Column.revision`.
    """

    features: Mapping[str, Feature]
    label: Feature | None = None
    classes: tuple[str, ...] | None = None
    table: Table | None = None
    labels: Mapping[str, Label] | None = None
    revision: int = 1

    @classmethod
    def of(
        cls,
        features: Mapping[str, Feature],
        labels: Mapping[str | None, Label],
        table: Table | None = None,
    ) -> "Schema":
        """Makes a schema from labels that are keyed as in `all_labels`."""
        if None in labels:
            only = labels[None]
            return cls(features=features, label=only.feature, classes=only.classes, table=table)
        named = {str(name): label for name, label in labels.items()}
        return cls(features=features, labels=named or None, table=table)

    @property
    def all_labels(self) -> dict[str | None, Label]:
        """Every label by name. One that does not come in a dict has the name None."""
        if self.label:
            return {None: Label(feature=self.label, classes=self.classes)}
        return {name: label for name, label in (self.labels or {}).items()}

    @property
    def task(self) -> str | None:
        """One of "binary", "multiclass" and "regression", or None when the label does not tell."""
        return self.all_labels[None].task if self.label else None

    @property
    def input_columns(self) -> dict[str, Column]:
        """By name, the columns that give features. It is empty if the data is no table."""
        return {column.name: column for column in self.table.inputs} if self.table else {}

    @property
    def label_name(self) -> str | None:
        return self.table.labels[0].name if self.table and self.label else None

    def label_key(self, column: Column) -> str | None:
        """Returns the name that a table's label column has in `all_labels`."""
        return column.name if self.labels else None

    def classes_of(self, column: Column) -> tuple[str, ...] | None:
        """Returns the classes of a table's label column, or None if it is a quantity."""
        return self.all_labels[self.label_key(column)].classes

    def raw_features(self) -> dict[str, Feature]:
        """Returns the inputs of an exported model.

        In a table, NaN, "" and an id of -1 are missing values, and lists are padded with "" and
        have no length beside them.
        """
        if self.table is None:
            return dict(self.features)
        return {column.name: column.raw_feature for column in self.table.inputs}

    def taking(self, names: Container[str]) -> "Schema":
        """Returns the schema of a signature that takes only these raw features."""
        if self.table:
            unused = {column.name for column in self.table.inputs if column.name not in names}
            return dataclasses.replace(self, table=self.table.ignoring(unused))
        # A sequence and its length are read together.
        kept = {}
        for name, feature in self.features.items():
            related = (name, name + LENGTH_SUFFIX, name.removesuffix(LENGTH_SUFFIX))
            if any(each in names for each in related):
                kept[name] = feature
        return dataclasses.replace(self, features=kept)

    def without(self, names: Container[str]) -> "Schema":
        """Returns the schema that lacks these columns or, if it has no table, these features."""
        schema = self.taking([name for name in self.raw_features() if name not in names])
        if schema.table:
            given = {name for column in schema.table.inputs for name in column.features()}
            features = {name: each for name, each in self.features.items() if name in given}
        else:
            kept = without_lengths(self.features).items()
            features = with_lengths({name: each for name, each in kept if name not in names})
        return dataclasses.replace(schema, features=features)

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
            labels={name: _label(saved) for name, saved in value.get("labels", {}).items()} or None,
            revision=value.get("revision", 1),
        )


def _label(saved: Mapping[str, Any]) -> Label:
    return Label(**_with_tuples({**saved, "feature": Feature(**_with_tuples(saved["feature"]))}))


def _to_json(value: object) -> Any:
    """Leaves out fields that are at their defaults, so a new field changes no stored schema."""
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
