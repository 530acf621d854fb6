"""What the user has set for a table, and the columns that those settings name."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trainer.errors import ConfigError, suggestion
from trainer.features.columns import positioned
from trainer.schema import Column, Table
from trainer.sources.tables.layout import plain_name


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choices:
    """What the user has decided. `options` are for reading files."""

    label: str | int | list[str | int]
    weight: str | int | None
    task: str | None
    types: Mapping[str | int, str]
    features: Sequence[str | int] | None
    keys: bool
    missing: Sequence[str]
    max_vocabulary: int
    hash_buckets: int | None
    options: Mapping[str, Any]


def check_labels(label: str | int | list[str | int], table: Table) -> None:
    names, labels = [column.name for column in table.columns], [c.name for c in table.labels]
    keys = label if isinstance(label, list) else [label]
    if {find_column("TableSource.label", key, names, table.folders) for key in keys} != set(labels):
        raise ConfigError(
            f"TableSource.label is {label!r}, but the run began with {listed(labels) or 'none'}. "
            "Restore it, or use another --train_dir or --start_new_model."
        )


def weighted_by(key: str | int, table: Table) -> Table:
    """The run's table as one source reads it, whose weights may be in a column of its own."""
    names = [column.name for column in table.columns]
    is_new = table.has_header and plain_name(str(key)) not in map(plain_name, names)
    name = (
        key
        if isinstance(key, str) and is_new
        else find_column("TableSource.weight", key, names, table.folders)
    )
    if name in (column.name for column in (*table.inputs, *table.labels)):
        raise ConfigError(
            f"The run trains on the column {name!r}, so it cannot be TableSource.weight. Set that "
            "for the training data of a new run."
        )
    columns = {
        c.name: c for c in table.ignoring([table.weight.name] if table.weight else []).columns
    }
    columns[name] = Column(name=name, type="weight")
    from_folders = names[len(positioned(table)) :]
    ordered = sorted(columns.values(), key=lambda column: column.name in from_folders)
    return dataclasses.replace(table, columns=tuple(ordered))


def listed(names: Iterable[str]) -> str:
    return " and ".join(map(repr, names))


def find_column(setting: str, key: str | int, names: list[str], uncounted: int) -> str:
    if str(key) in names and isinstance(key, str):
        return key
    if isinstance(key, int) or key.lstrip("-").isdecimal():
        count = len(names) - uncounted
        if -count <= int(key) < count:
            return names[:count][int(key)]
        if str(key) not in names:
            raise ConfigError(
                f"{setting} has the position {key}, but the table has {count} columns. Count "
                "from 0, or from -1 for the last."
            )
    for name in names:
        if plain_name(name) == plain_name(str(key)):
            return name
    raise ConfigError(
        f"{setting} names {key!r}, but the table's columns are {', '.join(names[:50])}. Give one "
        "of them, or a position from 0." + suggestion(str(key), names)
    )
