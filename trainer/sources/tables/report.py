"""Says what was inferred of a table."""

from collections.abc import Mapping

from trainer.schema import Column, Schema
from trainer.sources.tables.reading import TableFile

_COLUMNS_SHOWN = 60


def report(
    schema: Schema, first: TableFile, files: int, reasons: Mapping[str, str], unlabelled: int
) -> str:
    table = schema.table
    assert table
    notes = [f"{table.rows:,} training rows", *first.notes]
    notes += [f"skipped {unlabelled:,} rows with no label"] * bool(unlabelled)
    lines = [f"{first.path}{f' and {files - 1} more' * (files > 1)}: {'; '.join(notes)}."]
    shown = [c for i, c in enumerate(table.columns) if i < _COLUMNS_SHOWN or c.type == "label"]
    width = max(len(column.name) for column in shown)
    for column in shown:
        detail = reasons.get(column.name) or _detail(column, schema)
        lines.append(f"  {column.name:<{width}}  {column.type:<8}  {detail}")
    lines += [f"  and {len(table.columns) - len(shown)} more"] * (len(shown) < len(table.columns))
    return "\n".join([*lines, "To change these, set TableSource.types, label or task."])


def _detail(column: Column, schema: Schema) -> str:
    if column.type == "label":
        classes = schema.all_labels[column.name if schema.labels else None].classes or ()
        listed = ", ".join(map(repr, classes[:10])) + ", ..." * (len(classes) > 10)
        return (
            f"{'binary' if len(classes) == 2 else 'multiclass'}: {listed}"
            if classes
            else "regression"
        )
    if column.type in ("raw", "weight"):
        return "as written"
    if column.type == "id":
        return f"from 0 to {column.limit - 1:,}"
    if column.type == "number":
        buckets = len(column.boundaries) + 1
        named = f", {len(column.vocabulary):,} values" * bool(column.vocabulary)
        return f"mean {column.mean:.6g}, deviation {column.scale:.6g}, {buckets} buckets{named}"
    if column.type == "vector":
        return f"{column.size:,} numbers"
    if column.type == "date":
        return column.format
    if column.is_key:
        return f"{column.size:,} keys so far" + f", split at {column.format!r}" * bool(
            column.format
        )
    hashed = f", and {column.hash_buckets:,} hash buckets" * (column.hash_buckets > 1)
    return f"{len(column.vocabulary):,} values{hashed}" + f", split at {column.format!r}" * bool(
        column.format
    )
