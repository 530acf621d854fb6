"""Says what was inferred of a table."""

from trainer.features.columns import Column
from trainer.schema import Schema
from trainer.sources.tables.choices import NOT_CHOSEN
from trainer.sources.tables.reading import TableFile
from trainer.sources.tables.suspicions import twins

_COLUMNS_SHOWN = 60
_CLASSES_SHOWN = 10


def report(schema: Schema, first: TableFile, files: int) -> str:
    table = schema.table
    assert table
    source = f"{first.path} and {files - 1} more" if files > 1 else first.path
    lines = [f"{source}: {'; '.join([f'{table.rows:,} training rows', *first.notes])}."]
    # However many columns there are, it names each that the model does not get.
    shown = [
        column
        for index, column in enumerate(table.columns)
        if index < _COLUMNS_SHOWN or column.type == "label" or _is_left_out_unasked(column)
    ]
    width = max(len(column.name) for column in shown)
    for column in shown:
        details = [column.reason or _detail(column, schema), *_remarks(column)]
        lines.append(f"  {column.name:<{width}}  {column.type:<8}  {'; '.join(details)}")
    if len(shown) < len(table.columns):
        lines.append(f"  and {len(table.columns) - len(shown)} more")
    return "\n".join([*lines, "To change these, set TableSource.types, label or task."])


def _is_left_out_unasked(column: Column) -> bool:
    return column.type == "ignore" and not column.set_as and column.reason != NOT_CHOSEN


def _detail(column: Column, schema: Schema) -> str:
    if column.type == "label":
        classes = schema.all_labels[column.name if schema.labels else None].classes
        if not classes:
            return "regression"
        names = [
            *map(repr, classes[:_CLASSES_SHOWN]),
            *(["..."] if classes[_CLASSES_SHOWN:] else []),
        ]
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
    if values := [mark for mark in column.not_missing if mark not in (column.missing or ())]:
        remarks.append(f"{' or '.join(values)} would be a value, and not a missing one")
    if column.is_optional and column.type != "ignore":
        remarks.append("some files lack it")
    if pair := twins(column):
        remarks.append(f"{pair[0]!r} and {pair[1]!r} are two values")
    return remarks
