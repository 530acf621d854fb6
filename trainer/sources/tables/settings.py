"""TableSource's settings: checking them, finding the columns they name, and applying them."""

import codecs
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict, TypeVar, cast

from trainer.base import checks
from trainer.errors import ConfigError, suggestion
from trainer.schema import Column, Key, Schema, Table

T = TypeVar("T")

# Further marks for a missing value, or all of those of some columns.
Missing = Sequence[str] | Mapping[Key, Sequence[str]]
# Reasons to ignore a column. Stored schemas have these words.
NOT_CHOSEN = "not in TableSource.features"
AS_SET = "as set"
EMPTY = "it is empty"
UNIQUE = "nearly every row has a value of its own"
ROW_INDEX = "it is a row index"
_QUOTINGS = ("doubled", "backslash", "escaped", "none")
# The cells that mean a missing value by default.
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
class TableSettings:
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
        """Returns the columns that the settings give by name."""
        keys = (*self.labels, self.weight, *self.types, *(self.features or ()))
        return [key for key in keys if isinstance(key, str)]


class ColumnFinder:
    """Finds columns by name or by position. The last `uncounted` names have no position."""

    def __init__(self, names: Sequence[str], uncounted: int) -> None:
        self._names = names
        self._counted = names[: len(names) - uncounted]
        self._exact = set(names)

    @classmethod
    def of(cls, table: Table) -> "ColumnFinder":
        return cls([column.name for column in table.columns], table.folders)

    def one(self, setting: str, key: Key) -> str:
        """Returns the column that `key` names. `setting` is for messages."""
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

    def has(self, name: str) -> bool:
        """Whether a key is a position, or the name of a column or of a struct."""
        if name in self._exact or name.lstrip("-").isdecimal():
            return True
        plain = plain_name(name)
        return any(plain_name(own) == plain or own.startswith(f"{name}.") for own in self._names)

    def all(self, setting: str, key: Key) -> list[str]:
        """Like `one`, except that a struct's name stands for each of its fields."""
        fields = [] if key in self._exact else [n for n in self._names if n.startswith(f"{key}.")]
        return fields if fields and isinstance(key, str) else [self.one(setting, key)]

    def by_name(self, setting: str, given: Mapping[Key, T]) -> dict[str, T]:
        """Returns a setting's dict with a column's name for each key."""
        return {name: value for key, value in given.items() for name in self.all(setting, key)}

    def features(self, keys: Sequence[Key] | None) -> set[str]:
        """Returns the columns that TableSource.features names: by default, all."""
        if keys is None:
            return set(self._names)
        return set(self.by_name("features", dict.fromkeys(keys)))


def with_missing(table: Table, missing: Missing) -> Table:
    """Returns the table with the marks for a missing value that TableSource.missing gives."""
    if isinstance(missing, Mapping):
        by_column, further = ColumnFinder.of(table).by_name("missing", missing), []
    else:
        by_column, further = {}, list(missing)
    columns = []
    for column in table.columns:
        marks = None
        if column.name in by_column:
            marks = tuple(by_column[column.name])
        elif column.not_missing:
            marks = (*(mark for mark in USUAL_MARKS if mark not in column.not_missing), *further)
        columns.append(dataclasses.replace(column, missing=marks))
    return dataclasses.replace(table, columns=tuple(columns), missing=(*USUAL_MARKS, *further))


def with_further_marks(table: Table, missing: Missing) -> Table:
    """Returns the table with these marks for a missing value, besides its own."""
    given = with_missing(table, missing)
    further = given.missing[len(USUAL_MARKS) :]
    columns = tuple(
        dataclasses.replace(own, missing=(*table.marks(own), *further, *(new.missing or ())))
        for own, new in zip(table.columns, given.columns, strict=True)
    )
    return dataclasses.replace(table, columns=columns)


def weighted_by(key: Key, table: Table) -> Table:
    """Returns the table with another weight column, which the training data need not have."""
    names = [column.name for column in table.columns]
    is_new = table.has_header and plain_name(str(key)) not in map(plain_name, names)
    name = key if isinstance(key, str) and is_new else ColumnFinder.of(table).one("weight", key)
    if name in (column.name for column in (*table.inputs, *table.labels)):
        raise ConfigError(
            f"The run trains on the column {name!r}, so it cannot be TableSource.weight. Set that "
            "for the training data of a new run."
        )
    if table.weight:
        table = table.ignoring([table.weight.name])
    columns = {column.name: column for column in table.columns}
    missing = columns[name].missing if name in columns else None
    columns[name] = Column(name=name, type="weight", missing=missing)
    from_folders = names[len(table.positioned) :]
    ordered = sorted(columns.values(), key=lambda column: column.name in from_folders)
    return dataclasses.replace(table, columns=tuple(ordered))


def conflicts(settings: TableSettings, schema: Schema, *, is_training: bool) -> Iterator[str]:
    """Yields a sentence for each setting that differs from how the run began, and never may.

    A source of evaluation data need not repeat a setting.
    """
    table = schema.table
    assert table
    find, labels = ColumnFinder.of(table), [column.name for column in table.labels]
    if settings.label is not None:
        is_same = {find.one("label", key) for key in settings.labels} == set(labels)
        if not is_same or (labels and isinstance(settings.label, list) != bool(schema.labels)):
            began = labels[0] if schema.label else labels
            yield f"TableSource.label is {settings.label!r}, but the run began with {began!r}"
    for label in schema.all_labels.values():
        task = "classification" if label.classes else "regression"
        if settings.task not in (None, task):
            yield f"TableSource.task is {settings.task!r}, but the run began with {task}"
    if settings.keys and any(c.type in ("category", "list") and not c.is_key for c in table.inputs):
        yield "TableSource.keys is True, but the run began with vocabularies"
    if is_training and not settings.keys and any(column.is_key for column in table.inputs):
        yield "TableSource.keys is False, but the run began with keys"
    if is_training and table.limits:
        for name, value in settings.limits.items():
            if value != table.limits[name]:
                yield f"TableSource.{name} is {value}, but the run began with {table.limits[name]}"


def plain_name(name: str) -> str:
    """Returns the form in which two spellings of a column's name are equal."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def checked_marks(missing: Missing) -> Missing:
    """Validates TableSource.missing, and returns it with each mark as trimmed text."""

    def marks(setting: str, given: Sequence[str]) -> list[str]:
        return [str(mark).strip() for mark in checks.listed(setting, given)]

    if not isinstance(missing, Mapping):
        return marks("TableSource.missing", missing)
    keys = checked_columns("The keys of TableSource.missing", list(missing))
    return {key: marks(f"TableSource.missing[{key!r}]", missing[key]) for key in keys}


def is_column(key: object) -> bool:
    return isinstance(key, str | int) and not isinstance(key, bool)


def checked_columns(setting: str, keys: Sequence[Key]) -> list[Key]:
    listed = checks.listed(setting, keys)
    if not all(map(is_column, listed)):
        raise ConfigError(f"{setting} is {keys!r}. Give a list of names or positions.")
    return listed


def checked_options(
    separator: str | None = None,
    quoting: str | None = None,
    header: bool | None = None,
    skip_lines: int | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
) -> Options:
    """Validates the settings for how files are written, and returns those that are set."""
    if separator in ("\\t", "tab"):
        separator = "\t"
    if separator is not None and not (
        isinstance(separator, str) and separator.isascii() and re.fullmatch('[^"\r\n]+', separator)
    ):
        raise ConfigError(f"TableSource.separator is {separator!r}. Give one like ';' or '::'.")
    try:
        codecs.lookup(encoding or "utf-8")
    except (LookupError, TypeError):
        raise ConfigError(
            f"TableSource.encoding is {encoding!r}. Give one that Python knows, like 'shift_jis'."
        ) from None
    if date_format is not None and "%" not in str(date_format):
        raise ConfigError(f"TableSource.date_format is {date_format!r}. Give one like '%d/%m/%Y'.")
    options = {
        "separator": separator,
        "quoting": quoting and checks.choice("TableSource.quoting", quoting, _QUOTINGS),
        "header": None if header is None else checks.boolean("TableSource.header", header),
        "skip_lines": checks.optional_whole("TableSource.skip_lines", skip_lines, 0),
        "encoding": encoding,
        "decimal": decimal and checks.choice("TableSource.decimal", decimal, (".", ",")),
        "date_format": date_format,
    }
    return cast(Options, {name: value for name, value in options.items() if value is not None})
