"""Warnings about a table: a label that is an id or is given away, and values that are unseen."""

import collections
import re
from collections.abc import Iterator, Mapping

import numpy as np

from trainer.features import encoding
from trainer.schema import KEY_NAME, Column, Label, Schema
from trainer.sources.bound import BoundSource, Examples
from trainer.sources.chunks import Chunk, Ragged

_ROWS = 4000
_LEAST_ROWS = 50
_MANY_CLASSES = 50
_TOKEN = re.compile(r"(?i)(?=.*\d)[0-9a-f-]{8,}")
# Of the error that the label of a random other row would make.
_SUSPICIOUS_ERROR = 0.015
_ENOUGH_VALUES = 20_000
_MANY, _WORTH_SAYING = 0.3, 0.01
# Whole numbers that seldom repeated in training are quantities, and new ones are no surprise.
_RARE_AMONG_NAMES = 0.1
_READ_BYTES = 8 << 20
_SHARDS = 4


def label_warnings(source: BoundSource) -> Iterator[str]:
    """Yields a warning for each label that looks like an id, or that one column gives away."""
    schema, table = source.schema, source.schema.table
    if not (table and table.labels) or source.rows < _LEAST_ROWS:
        return
    keys = {}  # the feature that tells each column's values apart
    for column in table.inputs:
        if column.type not in ("list", "vector"):
            exact = column.ids_name if column.is_text else None
            keys[column.name] = exact or column.name
    blocks = [
        ({name: rows.features[key] for name, key in keys.items()}, rows.labels)
        for rows in sample_rows(source, _ROWS, few_shards=True)
    ]
    count = sum(len(next(iter(labels.values()))) for _, labels in blocks)
    order = np.random.default_rng(0).permutation(count)
    cells = {name: np.concatenate([found[name] for found, _ in blocks])[order] for name in keys}
    for column, (key, label) in zip(table.labels, schema.all_labels.items(), strict=True):
        truth = np.concatenate([labels[key] for _, labels in blocks])[order]
        if _is_id(column, label, truth, table.rows):
            yield (
                f"The label {column.name!r} looks like an id, which cannot be learnt. If it is "
                "one, set TableSource.label, or LABEL in tabular.gin."
            )
            continue
        leaks = [name for name, values in cells.items() if _gives_away(values, truth, label)]
        if leaks:
            yield (
                f"The column {' and '.join(map(repr, leaks[:5]))} alone gives {column.name!r} "
                "away. If it is not known when you predict, set it to 'ignore' in "
                "TableSource.types."
            )


def _is_id(column: Column, label: Label, truth: np.ndarray, rows: int) -> bool:
    is_named = bool(KEY_NAME.search(column.name))
    classes = label.classes
    if classes:
        is_rare = is_named or len(classes) * 5 > rows
        return (len(classes) > _MANY_CLASSES and is_rare) or all(map(_TOKEN.fullmatch, classes))
    # Row numbers fill their range, each once.
    is_serial = len(np.unique(truth)) == len(truth) and np.ptp(truth) < 2 * rows
    return bool((truth == np.floor(truth)).all() and (is_named or is_serial))


def _gives_away(values: np.ndarray, truth: np.ndarray, label: Label) -> bool:
    """Returns whether a column's neighbouring values, or equal ones, have the same label."""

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


class UnseenValues:
    """Counts the values of each column that its training vocabulary lacks."""

    def __init__(self, schema: Schema) -> None:
        self._columns = [
            column
            for column in (schema.table.inputs if schema.table else ())
            if column.ids_name and (column.type != "number" or column.rare < _RARE_AMONG_NAMES)
        ]
        self._unseen: collections.Counter[str] = collections.Counter()
        self._present: collections.Counter[str] = collections.Counter()

    def add(self, features: Mapping[str, np.ndarray]) -> None:
        for column in self._columns:
            name = column.ids_name
            if name and name in features:
                self._count(column, features[name])

    def add_raw(self, inputs: Chunk) -> None:
        """Counts an export's inputs, until it has enough values of a column."""
        for column in self._columns:
            if self._present[column.name] >= _ENOUGH_VALUES:
                continue
            values = raw_values(inputs[column.name], column)[:_ENOUGH_VALUES]
            words = (v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values)
            self._count(column, encoding.Vocabulary(column).ids(encoding.keys_of(words, column)))

    def shares(self, above: float) -> str:
        """Lists the columns in which more than this share of the values were unseen."""
        shares = {name: self._unseen[name] / count for name, count in (+self._present).items()}
        return ", ".join([f"{v:.0%} of {name!r}" for name, v in shares.items() if v > above][:10])

    def warnings(self, what: str) -> Iterator[str]:
        many = self.shares(_MANY)
        if many:
            yield (
                f"Many values in {what} were unseen or rare in training, and get no weights of "
                f"their own: {many}. Check that both write them alike."
            )

    def _count(self, column: Column, ids: np.ndarray) -> None:
        self._unseen[column.name] += int((ids > len(column.vocabulary)).sum())
        self._present[column.name] += int(np.count_nonzero(ids))


def raw_values(given: np.ndarray | Ragged, column: Column) -> np.ndarray:
    """Returns the values in an export's input, end to end and without any weights."""
    values = given.values if isinstance(given, Ragged) else given
    if column.has_weights:
        return np.array([re.sub(encoding.WEIGHTED, r"\1", entry) for entry in values], object)
    return values


def new_value_warnings(source: BoundSource, part: str) -> Iterator[str]:
    """Yields a warning if a later part has many values that the first one's vocabulary lacks."""
    if not source.schema.table:
        return
    unseen = UnseenValues(source.schema)
    for rows in sample_rows(source, _ENOUGH_VALUES, few_shards=True):
        unseen.add(rows.features)
    some = unseen.shares(_WORTH_SAYING)
    if some:
        yield (
            f"Values in {part} that were unseen or rare in the first part get no weights of their "
            f"own: {some}. A new run with TableSource.keys = True gives every value its own."
        )


def sample_rows(source: BoundSource, most: int, *, few_shards: bool = False) -> Iterator[Examples]:
    """Reads up to `most` random rows, in bounded memory. With `few_shards`, it decodes little."""
    among: int | np.ndarray = source.rows
    if few_shards and source.shards:
        edges = source.shards.index.edges
        smallest = np.argsort(np.diff(edges), kind="stable")[: max(len(edges) // 64, 2)]
        among = np.concatenate([np.arange(*edges[n : n + 2]) for n in smallest[:_SHARDS]])
    count = min(most, among if isinstance(among, int) else len(among))
    rows = np.random.default_rng(0).choice(among, count, replace=False)
    reads = min(-(-len(rows) * source.row_bytes // _READ_BYTES), len(rows))
    return map(source.read, np.array_split(np.sort(rows), reads))
