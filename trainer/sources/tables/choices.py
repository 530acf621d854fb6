"""What the user has set for a table, and the columns that those settings name."""

import dataclasses
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypedDict

from trainer.errors import ConfigError, suggestion
from trainer.features.columns import Column, Table, positioned
from trainer.schema import Schema

_log = logging.getLogger(__name__)

Key = str | int
# Further marks for a missing value, or all of those of some columns.
Missing = Sequence[str] | Mapping[Key, Sequence[str]]
NOT_CHOSEN = "not in TableSource.features"
USUAL_MARKS = (
    *("?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"),
    "__HIVE_DEFAULT_PARTITION__",
)


class Options(TypedDict, total=False):
    """TableSource's settings for how files are written."""

    separator: str
    quoting: str
    header: bool
    skip_lines: int
    encoding: str
    decimal: str
    date_format: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choices:
    """TableSource's settings. `label` is None where it is left to be the last column."""

    label: Key | list[Key] | None
    weight: Key | None
    task: str | None
    types: Mapping[Key, str]
    features: Sequence[Key] | None
    keys: bool
    missing: Missing
    max_vocabulary: int
    hash_buckets: int | None
    options: Options

    @property
    def labels(self) -> list[Key]:
        if isinstance(self.label, list):
            return self.label
        return [-1 if self.label is None else self.label]

    @property
    def limits(self) -> dict[str, int | None]:
        return {"max_vocabulary": self.max_vocabulary, "hash_buckets": self.hash_buckets}

    def names(self) -> list[str]:
        """The columns that the settings name."""
        keys = (*self.labels, self.weight, *self.types, *(self.features or ()))
        return [key for key in keys if isinstance(key, str)]


class Finder:
    """Finds the columns that settings name. The last `uncounted` names have no position."""

    def __init__(self, names: Sequence[str], uncounted: int) -> None:
        self._names = names
        self._counted = names[: len(names) - uncounted]
        self._exact = set(names)

    @classmethod
    def of(cls, table: Table) -> "Finder":
        return cls([column.name for column in table.columns], table.folders)

    def one(self, setting: str, key: Key) -> str:
        if key in self._exact:
            return str(key)
        if isinstance(key, int) or key.lstrip("-").isdecimal():
            count = len(self._counted)
            if -count <= int(key) < count:
                return self._counted[int(key)]
            if str(key) not in self._exact:
                raise ConfigError(
                    f"TableSource.{setting} has the position {key}, but the table has {count} "
                    "columns. Count from 0, or from -1 for the last."
                )
        for name in self._names:
            if plain_name(name) == plain_name(str(key)):
                return name
        raise ConfigError(
            f"TableSource.{setting} names {key!r}, but the table's columns are "
            f"{', '.join(self._names[:50])}. Give one of them, or a position from 0."
            + suggestion(str(key), self._names)
        )

    def all(self, setting: str, key: Key) -> list[str]:
        """A struct's name stands for each of its fields."""
        fields = [] if key in self._exact else [n for n in self._names if n.startswith(f"{key}.")]
        return fields if fields and isinstance(key, str) else [self.one(setting, key)]

    def types(self, choices: Choices) -> dict[str, str]:
        return {
            name: kind for key, kind in choices.types.items() for name in self.all("types", key)
        }

    def features(self, choices: Choices) -> set[str]:
        if choices.features is None:
            return set(self._names)
        return {name for key in choices.features for name in self.all("features", key)}


def with_missing(table: Table, missing: Missing) -> Table:
    """The table with the marks for a missing value that TableSource.missing gives each column."""
    exact: dict[str, tuple[str, ...]] = {}
    if isinstance(missing, Mapping):
        find = Finder.of(table)
        exact = {
            n: tuple(marks) for key, marks in missing.items() for n in find.all("missing", key)
        }
    further = () if isinstance(missing, Mapping) else tuple(missing)

    def marks(column: Column) -> tuple[str, ...] | None:
        if column.name in exact or not column.not_missing:
            return exact.get(column.name)
        return (*(mark for mark in USUAL_MARKS if mark not in column.not_missing), *further)

    columns = tuple(dataclasses.replace(column, missing=marks(column)) for column in table.columns)
    return dataclasses.replace(table, columns=columns, missing=(*USUAL_MARKS, *further))


def with_further_marks(table: Table, missing: Missing) -> Table:
    """The table with these marks for a missing value besides its own."""
    given = with_missing(table, missing)
    further = given.missing[len(USUAL_MARKS) :]
    columns = tuple(
        dataclasses.replace(own, missing=(*table.marks(own), *further, *(new.missing or ())))
        for own, new in zip(table.columns, given.columns, strict=True)
    )
    return dataclasses.replace(table, columns=columns)


def weighted_by(key: Key, table: Table) -> Table:
    """The run's table as one source reads it, whose weights may be in a column of its own."""
    names = [column.name for column in table.columns]
    is_new = table.has_header and plain_name(str(key)) not in map(plain_name, names)
    name = key if isinstance(key, str) and is_new else Finder.of(table).one("weight", key)
    if name in (column.name for column in (*table.inputs, *table.labels)):
        raise ConfigError(
            f"The run trains on the column {name!r}, so it cannot be TableSource.weight. Set that "
            "for the training data of a new run."
        )
    columns = {
        c.name: c for c in table.ignoring([table.weight.name] if table.weight else []).columns
    }
    earlier = columns.get(name, Column(name=name, type="weight"))
    columns[name] = Column(name=name, type="weight", missing=earlier.missing)
    from_folders = names[len(positioned(table)) :]
    ordered = sorted(columns.values(), key=lambda column: column.name in from_folders)
    return dataclasses.replace(table, columns=tuple(ordered))


def differences(choices: Choices, schema: Schema, *, is_training: bool) -> Iterator[str]:
    """Says of each setting that a run's schema would overrule how the run began.

    Other data than the training data need not repeat a setting.
    """
    table = schema.table
    assert table
    find, labels = Finder.of(table), [column.name for column in table.labels]
    if choices.label is not None:
        is_same = {find.one("label", key) for key in choices.labels} == set(labels)
        if not is_same or (labels and isinstance(choices.label, list) != bool(schema.labels)):
            began = labels[0] if schema.label else labels
            yield f"TableSource.label is {choices.label!r}, but the run began with {began!r}"
    for label in schema.all_labels.values():
        task = "classification" if label.classes else "regression"
        if choices.task not in (None, task):
            yield f"TableSource.task is {choices.task!r}, but the run began with {task}"
    keyed = {column.is_key for column in table.inputs if column.type in ("category", "list")}
    if choices.keys and False in keyed:
        yield "TableSource.keys is True, but the run began with vocabularies"
    if is_training and not choices.keys and any(column.is_key for column in table.inputs):
        yield "TableSource.keys is False, but the run began with keys"
    for setting, value in choices.limits.items() if is_training and table.limits else ():
        if value != (began_with := (table.limits or {})[setting]):
            yield f"TableSource.{setting} is {value}, but the run began with {began_with}"
    types, chosen = find.types(choices), find.features(choices)
    for column in (c for c in table.columns if c.type not in ("label", "weight")):
        given, name = types.get(column.name), column.name
        began = "without it" if column.type == "ignore" else f"with it as a {column.type}"
        if name not in chosen:
            if column.type != "ignore":
                yield f"TableSource.features leaves out {name!r}, but the run began {began}"
        elif column.revision == 1 and column.type == "ignore":
            # The run does not say why, and the settings may be the ones that it began with.
            if given not in (None, "ignore") or (choices.features and not given):
                _log.warning("The run began without the column %r, which stays unused.", name)
        elif given not in (None, column.type, column.set_as) and not _was_nested(column, given):
            yield f"TableSource.types makes {name!r} a {given}, but the run began {began}"
        elif column.reason == NOT_CHOSEN and not given and (is_training or choices.features):
            yield f"TableSource.features now includes {name!r}, but the run began {began}"
        elif is_training and column.set_as and not given:
            yield f"TableSource.types no longer makes {name!r} a {column.set_as}, as the run began"


def plain_name(name: str) -> str:
    """The form in which two spellings of a column's name are equal."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def listed(names: Iterable[str]) -> str:
    return " and ".join(map(repr, names))


def _was_nested(column: Column, given: str | None) -> bool:
    """Whether this type gave such a column from lists, in a run that does not say what was set."""
    pairs = {("list", "category"), ("vector", "number"), ("vector", "raw")}
    return column.revision == 1 and (column.type, given) in pairs and column.format in ("", "|")
