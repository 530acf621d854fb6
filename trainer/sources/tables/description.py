"""The description of a table's columns that a new run prints."""

from collections.abc import Sequence

from trainer.schema import Column, Schema
from trainer.sources.tables.audit import similar_values
from trainer.sources.tables.settings import NOT_CHOSEN
from trainer.sources.tables.table_file import TableFile

_COLUMNS_SHOWN = 60
_CLASSES_SHOWN = 10


def describe_table(schema: Schema, first: TableFile, files: int) -> str:
    """Returns the log's description of a table: a line for each column."""
    table = schema.table
    assert table
    source = f"{first.path} and {files - 1} more" if files > 1 else first.path
    lines = [f"{source}: {'; '.join([f'{table.rows:,} training rows', *first.notes])}."]
    # However many columns there are, it names each that the model does not get.
    shown = list(table.columns[:_COLUMNS_SHOWN])
    for column in table.columns[_COLUMNS_SHOWN:]:
        is_dropped = column.type == "ignore" and not column.set_as and column.reason != NOT_CHOSEN
        if is_dropped or column.type == "label":
            shown.append(column)
    lines.append(describe_columns(shown, schema))
    if len(shown) < len(table.columns):
        lines.append(f"  and {len(table.columns) - len(shown)} more")
    return "\n".join([*lines, "To change these, set TableSource.types, label or task."])


def describe_columns(columns: Sequence[Column], schema: Schema) -> str:
    width, lines = max(len(column.name) for column in columns), []
    for column in columns:
        details = [column.reason or _detail(column, schema), *_remarks(column)]
        lines.append(f"  {column.name:<{width}}  {column.type:<8}  {'; '.join(details)}")
    return "\n".join(lines)


def _detail(column: Column, schema: Schema) -> str:
    """Describes what was inferred of one column."""
    if column.type == "label":
        classes = schema.classes_of(column)
        if not classes:
            return "regression"
        names = [repr(name) for name in classes[:_CLASSES_SHOWN]]
        if len(classes) > _CLASSES_SHOWN:
            names.append("...")
        return f"{'binary' if len(classes) == 2 else 'multiclass'}: {', '.join(names)}"
    if column.type in ("raw", "weight"):
        return "as written"
    if column.type == "id":
        return f"from 0 to {column.limit - 1:,}"
    if column.type == "vector":
        return f"{column.size:,} numbers"
    if column.type == "date":
        return column.format
    details = []
    if column.type == "number":
        details = [f"mean {column.mean:.6g}", f"deviation {column.scale:.6g}"]
        details.append(f"{len(column.boundaries) + 1} buckets")
    if column.is_key:
        details.append(f"{column.size:,} keys so far")
    elif column.hash_buckets:
        details.append(f"{len(column.vocabulary):,} values")
    if column.type != "number" and column.hash_buckets > 1:
        details.append(f"and {column.hash_buckets:,} hash buckets")
    if column.type == "list":
        details.append("of a sparse vector" if column.is_sparse else f"split at {column.format!r}")
    if column.has_weights:
        details.append("with weights")
    return ", ".join(details)


def _remarks(column: Column) -> list[str]:
    remarks = []
    values = [mark for mark in column.not_missing if mark not in (column.missing or ())]
    if values:
        remarks.append(f"{' or '.join(values)} would be a value, and not a missing one")
    if column.is_optional and column.type != "ignore":
        remarks.append("some files lack it")
    pair = similar_values(column)
    if pair:
        remarks.append(f"{pair[0]!r} and {pair[1]!r} are two values")
    return remarks
