"""Finds a table's columns in the names of all its files, and what the settings make of each."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

from trainer.errors import ConfigError
from trainer.features.columns import REVISION, Column, Table
from trainer.sources.files import File, NoRows, no_rows
from trainer.sources.tables import values
from trainer.sources.tables.choices import NOT_CHOSEN, Choices, Finder, plain_name, with_missing
from trainer.sources.tables.formats import open_table
from trainer.sources.tables.reading import Hints, TableFile

ROW_INDEX = "it is a row index"
_INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__|__null_dask_index__")


class Outline(NamedTuple):
    """In `table`, a feature's type is still "". `files` are those that have rows."""

    table: Table
    files: list[File]
    first: TableFile


def outline(files: Sequence[File], choices: Choices) -> Outline:
    first, files, names, partial = _names(files, choices)
    own = values.names_of(first)
    # A writer's index comes last, and is no more the label for that.
    index = [own[place] for place in first.index]
    counted = [name for name in own if name not in index]
    folders = list({name: 0 for file in files for name, _ in file.folders if name not in names})
    counted = [*folders, *counted] if first.counts_folders else counted
    ordered = list(dict.fromkeys([*counted, *names, *folders]))
    find = Finder(ordered, len(ordered) - len(counted))
    unnamed = unnamed_index(first)
    keys = choices.labels
    if choices.label is None:
        keys = [next((name for name in reversed(counted) if name not in unnamed), -1)]
    targets = {find.one("label", key): "label" for key in keys}
    if choices.weight is not None:
        weight = find.one("weight", choices.weight)
        if targets.setdefault(weight, "weight") != "weight":
            raise ConfigError(
                f"The column {weight!r} is both the weight and the label, which by default is the "
                "last column. Set TableSource.label, or LABEL in tabular.gin."
            )
    types, chosen = find.types(choices), find.features(choices)
    for name in types.keys() & targets.keys():
        remedy = "Set TableSource.task instead, or" if targets[name] == "label" else "Then"
        raise ConfigError(
            f"TableSource.types has {name!r}, which is the {targets[name]} and takes no type. "
            f"{remedy} leave it out of TableSource.types."
        )

    for name in (name for name, kind in types.items() if kind != "ignore" and name not in chosen):
        raise ConfigError(
            f"TableSource.types has {name!r}, which TableSource.features leaves out. Add it to the "
            "one, or remove it from the other."
        )

    def outlined(name: str) -> Column:
        column = Column(name=name, type=targets.get(name, ""), revision=REVISION)
        if name in targets:
            return column
        column = dataclasses.replace(
            column, set_as=types.get(name, ""), is_optional=name in partial
        )
        is_asked_for = name in types or choices.features is not None
        if name not in chosen:
            return dataclasses.replace(column, type="ignore", reason=NOT_CHOSEN)
        if column.set_as == "ignore" or (name in unnamed and not is_asked_for):
            reason = "as set" if column.set_as else ROW_INDEX
            return dataclasses.replace(column, type="ignore", reason=reason)
        return column

    table = Table(
        columns=tuple(map(outlined, ordered)),
        rows=0,
        has_header=first.has_header,
        missing=(),
        options=choices.options,
        folders=len(ordered) - len(counted),
        revision=2,
        dialect={"separator": first.separator},
        limits=choices.limits,
    )
    return Outline(with_missing(table, choices.missing), files, first)


def _names(
    files: Sequence[File], choices: Choices
) -> tuple[TableFile, list[File], list[str], set[str]]:
    """The first file that has rows, all of those, their columns, and the ones that some lack."""
    hints, first, kept = Hints(choices.options, choices.names()), None, []
    names: dict[str, str] = {}
    in_all: set[str] | None = None
    for file in files:
        with contextlib.suppress(NoRows):
            opened = open_table(file, hints)
            first = first or opened
            kept.append(dataclasses.replace(file, dialect=tuple(opened.dialect.items())))
            if opened is first or (first.has_header and opened.has_header):
                own = values.names_of(opened)
                plain = {plain_name(name) for name in (*own, *opened.folders())}
                # The first file's names may differ from each other only in their spelling.
                known = set() if opened is first else set(names.values())
                unnamed = set() if opened is first else unnamed_index(opened)
                fresh = (n for n in own if plain_name(n) not in known and n not in unnamed)
                names |= {name: plain_name(name) for name in fresh}
                in_all = plain if in_all is None else in_all & plain
            known_names = list(names) if first.has_header else []
            dialect = {"separator": first.separator}
            hints = Hints(choices.options, known_names, first.has_header, len(first.names), dialect)
    if first is None:
        raise no_rows(files[0].path)
    return (
        first,
        kept,
        list(names),
        {n for n, plain in names.items() if plain not in (in_all or ())},
    )


def unnamed_index(file: TableFile) -> set[str]:
    """The columns that hold a data frame's row numbers: they have no name, or a made-up one."""
    names = values.names_of(file)
    leading = next((place for place, name in enumerate(file.names) if name), 0)
    return {
        name
        for place, (name, written) in enumerate(zip(names, file.names, strict=True))
        if _INDEX_NAME.fullmatch(written)
        or (not written and (place < leading or place in file.index))
    }
