"""Which of a run's columns TableSource's settings ask to change, and the schema once they have."""

import dataclasses
from collections.abc import Iterator, Sequence

from trainer.errors import ConfigError
from trainer.schema import REVISION, Column, Schema, Table
from trainer.sources.files import File
from trainer.sources.tables.settings import (
    AS_SET,
    NOT_CHOSEN,
    ROW_INDEX,
    UNIQUE,
    ColumnFinder,
    TableSettings,
    plain_name,
)


def differences(
    settings: TableSettings, table: Table, *, is_training: bool
) -> Iterator[tuple[str, str]]:
    """Yields the name of each column that the settings make another, and a sentence about it.

    A source of evaluation data need not repeat a setting.
    """
    table = table.with_columns(_unknown(settings, table))
    find = ColumnFinder.of(table)
    types, chosen = find.by_name("types", settings.types), find.features(settings.features)
    for column in table.columns:
        if column.type in ("label", "weight"):
            continue
        given, name, is_ignored = types.get(column.name), column.name, column.type == "ignore"
        has = "does not use it" if is_ignored else f"has it as a {column.type}"
        # These reasons hold only while no setting names the column.
        is_unasked = column.reason in (UNIQUE, ROW_INDEX) or column.is_unexplained
        is_listed = settings.features is not None
        if name not in chosen:
            if not is_ignored:
                yield name, f"TableSource.features leaves out {name!r}, but the run {has}"
        elif given not in (None, column.type, column.set_as) and not _was_nested(column, given):
            what = f"ignores {name!r}" if given == "ignore" else f"makes {name!r} a {given}"
            yield name, f"TableSource.types {what}, but the run {has}"
        elif given:
            continue
        elif (column.reason == NOT_CHOSEN and is_training) or (
            is_listed and (is_unasked or column.reason == NOT_CHOSEN)
        ):
            yield name, f"TableSource.features now includes {name!r}, but the run {has}"
        elif is_training and column.set_as:
            yield name, f"TableSource.types no longer has {name!r}, as it had in the run"


def changed(
    schema: Schema, settings: TableSettings, names: Sequence[str], files: Sequence[File]
) -> Schema:
    """The schema once the named columns are as the settings ask. The files show any new ones."""
    # Imported on use, because only tasks that read a table should pay for Arrow's memory.
    from trainer.sources.tables import inference

    assert schema.table
    table = schema.table
    known = table.with_columns(_unknown(settings, table))
    find = ColumnFinder.of(known)
    types, chosen = find.by_name("types", settings.types), find.features(settings.features)
    columns = {}
    for name in names:
        if name not in chosen:
            columns[name] = Column(name=name, type="ignore", reason=NOT_CHOSEN, revision=REVISION)
        elif types.get(name) == "ignore":
            columns[name] = Column(
                name=name, type="ignore", set_as="ignore", reason=AS_SET, revision=REVISION
            )
    added = [name for name in names if name not in columns]
    if added:
        missing = settings.missing
        if isinstance(missing, dict):
            missing = {n: m for n, m in find.by_name("missing", missing).items() if n in added}
        asked = dataclasses.replace(
            settings,
            label=[],
            weight=None,
            task=None,
            features=added,
            types={name: types[name] for name in added if name in types},
            missing=missing,
            options={**settings.options, "header": table.has_header},
        )
        for column in inference.infer_columns(files, asked):
            columns[column.name] = _as_added(column, table, files[0])
    began_with = table.first_counts()
    table = dataclasses.replace(table.with_columns([*columns.values()]), began_with=began_with)
    features = [item for column in table.inputs for item in column.features().items()]
    inference.check_features(features, table)
    kept = [name for name, feature in schema.features.items() if (name, feature) in features]
    ordered = {name: schema.features[name] for name in kept} | dict(features)
    return dataclasses.replace(schema, features=ordered, table=table)


def _as_added(column: Column, table: Table, file: File) -> Column:
    """A newly inferred column as the run has it: files from before it may lack it."""
    if column.type == "ignore":
        raise ConfigError(
            f"{file.path} has no value in the column {column.name!r}, so its type cannot be told. "
            "Give it one in TableSource.types, or add the column once the files have values."
        )
    for old in table.columns:
        if plain_name(old.name) == plain_name(column.name):
            if old.type == column.type:
                return dataclasses.replace(old, set_as=column.set_as)
            column = dataclasses.replace(column, name=old.name)
    return dataclasses.replace(column, is_optional=True)


def _unknown(settings: TableSettings, table: Table) -> list[Column]:
    """A column that is not used, for each name in the settings that the table does not have."""
    find = ColumnFinder.of(table)
    keys = [*(settings.features or ()), *settings.types]
    names = [key for key in keys if isinstance(key, str) and not find.has(key)]
    return [
        Column(name=name, type="ignore", reason=NOT_CHOSEN, revision=REVISION) for name in names
    ]


def _was_nested(column: Column, given: str | None) -> bool:
    """Returns whether this type gave such a column from lists, in a run of revision 1."""
    pairs = {("list", "category"), ("vector", "number"), ("vector", "raw")}
    return column.revision == 1 and (column.type, given) in pairs and column.format in ("", "|")
