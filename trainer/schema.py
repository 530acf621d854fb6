"""What the rows of a data set look like. Computed once a run and stored with it."""

import dataclasses
from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, Any

from trainer.features.columns import (
    BUCKET_SUFFIX,
    LENGTH_SUFFIX,
    Column,
    Feature,
    Label,
    Table,
    raw_feature,
    task_of,
)

if TYPE_CHECKING:
    import tensorflow as tf

__all__ = ["BUCKET_SUFFIX", "LENGTH_SUFFIX", "Column", "Feature", "Label", "Schema", "Table"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schema:
    """The features and label of a source. `classes` names the classes of an integer label.

    When labels come as a dict, `labels` describes each, and `label` is None. `revision` is as a
    Column's, for the text that a model gives to `context.embedding`.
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
        """The schema whose `all_labels` these are."""
        if only := labels.get(None):
            return cls(features=features, label=only.feature, classes=only.classes, table=table)
        named = {str(name): label for name, label in labels.items()}
        return cls(features=features, labels=named or None, table=table)

    @property
    def all_labels(self) -> dict[str | None, Label]:
        """By name. A label that does not come in a dict has the name None."""
        if self.label:
            return {None: Label(feature=self.label, classes=self.classes)}
        return {name: label for name, label in (self.labels or {}).items()}

    @property
    def task(self) -> str | None:
        """One of "binary", "multiclass" and "regression", or None when the label does not tell."""
        return task_of(self.all_labels[None]) if self.label else None

    @property
    def label_name(self) -> str | None:
        return self.table.label.name if self.table and self.label else None

    def raw_features(self) -> dict[str, Feature]:
        """What a served model takes.

        In a table, NaN, "" and an id of -1 are missing values, and lists are padded with "" and
        have no length beside them.
        """
        if self.table is None:
            return dict(self.features)
        return {column.name: raw_feature(column) for column in self.table.inputs}

    def taking(self, names: Container[str]) -> "Schema":
        """The schema of a signature that takes only these raw features."""
        if self.table:
            unused = {column.name for column in self.table.inputs if column.name not in names}
            return dataclasses.replace(self, table=self.table.ignoring(unused))
        # A sequence and its length are read together.
        kept = {
            name: feature
            for name, feature in self.features.items()
            if any(
                n in names for n in (name, name + LENGTH_SUFFIX, name.removesuffix(LENGTH_SUFFIX))
            )
        }
        return dataclasses.replace(self, features=kept)

    def encode(self, raw: Mapping[str, "tf.Tensor"]) -> dict[str, "tf.Tensor"]:
        """Turns tensors of raw features into those that training saw, with stateless ops."""
        if self.table is None:
            return dict(raw)
        from trainer.features.tensors import encode_tensors

        encoded = encode_tensors(self.table, raw)
        return {name: encoded[name] for name in self.features if name in encoded}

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
