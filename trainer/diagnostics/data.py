"""Looks for a label that is an id, and for a column that gives the label away."""

import re
from collections.abc import Iterator

import numpy as np

from trainer.diagnostics.sample import sample
from trainer.features.columns import KEY_NAME, ids_name
from trainer.schema import Column, Label
from trainer.sources.bound import BoundSource

_ROWS = 4000
_LEAST_ROWS = 50
_MANY_CLASSES = 50
_TOKEN = re.compile(r"(?i)(?=.*\d)[0-9a-f-]{8,}")
# Of the error that the label of a random other row would make.
_SUSPICIOUS_ERROR = 0.015


def doubts(source: BoundSource) -> Iterator[str]:
    schema, table = source.schema, source.schema.table
    if not (table and table.labels) or source.rows < _LEAST_ROWS:
        return
    single = [c for c in table.inputs if c.type not in ("list", "vector")]
    keys = {c.name: (c.is_text and ids_name(c)) or c.name for c in single}
    rows = sample(source, _ROWS, thrifty=True)
    parts = [({n: r.features[k] for n, k in keys.items()}, r.labels) for r in rows]
    count = sum(len(next(iter(labels.values()))) for _, labels in parts)
    order = np.random.default_rng(0).permutation(count)
    cells = {name: np.concatenate([found[name] for found, _ in parts])[order] for name in keys}
    for column, (key, label) in zip(table.labels, schema.all_labels.items(), strict=True):
        truth = np.concatenate([labels[key] for _, labels in parts])[order]
        if _is_id(column, label, truth, table.rows):
            yield (
                f"The label {column.name!r} looks like an id, which cannot be learnt. If it is "
                "one, set TableSource.label, or LABEL in tabular.gin."
            )
        elif telling := [n for n, values in cells.items() if _tells(values, truth, label)]:
            yield (
                f"The column {' and '.join(map(repr, telling[:5]))} alone gives {column.name!r} "
                "away. If it is not known when you predict, set it to 'ignore' in "
                "TableSource.types."
            )


def _is_id(column: Column, label: Label, truth: np.ndarray, rows: int) -> bool:
    is_named = bool(KEY_NAME.search(column.name))
    if classes := label.classes:
        is_rare = is_named or len(classes) * 5 > rows
        return (len(classes) > _MANY_CLASSES and is_rare) or all(map(_TOKEN.fullmatch, classes))
    # Row numbers fill their range, each once.
    is_serial = len(np.unique(truth)) == len(truth) and np.ptp(truth) < 2 * rows
    return bool((truth == np.floor(truth)).all() and (is_named or is_serial))


def _tells(values: np.ndarray, truth: np.ndarray, label: Label) -> bool:
    """Whether neighbours in a column have the same label: equal ones, if most have an equal."""

    def errors(labels: np.ndarray) -> np.ndarray:
        steps = np.diff(labels.astype(float))
        return np.asarray(steps != 0 if label.classes else np.square(steps))

    order = np.argsort(values, kind="stable")
    found, is_equal = errors(truth[order]), np.diff(values[order]) == 0
    if is_equal.mean() > 0.5:
        found = found[is_equal]
    by_chance = errors(truth)
    is_enough = np.count_nonzero(by_chance) > _LEAST_ROWS / 2
    return bool(is_enough and found.mean() < _SUSPICIOUS_ERROR * by_chance.mean())
