"""Reads files of any supported kind as blocks of an export's inputs."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from trainer.errors import ConfigError, DataError, suggestion
from trainer.schema import LENGTH_SUFFIX, Column, Schema, Table, without_lengths
from trainer.serving.predict import json_lines, objects
from trainer.serving.predict.shares import Share
from trainer.serving.predict.signature import Request, Signature
from trainer.sources import idx
from trainer.sources.chunks import Chunk, Ragged
from trainer.sources.files import WHOLE, File, Span
from trainer.sources.findings import ANSWERED, ANSWERED_EMPTY, Findings
from trainer.sources.npz import open_archive
from trainer.sources.records import framing, inspection
from trainer.sources.tables import cells
from trainer.sources.tables.audit import total_row_warning
from trainer.sources.tables.json_lines import JsonTable
from trainer.sources.tables.scanning import locate_columns, open_table
from trainer.sources.tables.table_file import CellBlock, Hints, TableFile
from trainer.sources.tables.values import ColumnValues

_log = logging.getLogger(__name__)


def requests(share: Share, signature: Signature, keys: Sequence[str]) -> Iterator[Request]:
    """Reads a share of a file."""
    file, schema, name = share.file, signature.schema, share.file.path.lower()
    # A row of arrays may be far longer than a table's.
    if not schema.table and name.endswith(json_lines.SUFFIXES):
        return _within(share, _lines(file, schema, keys))
    if name.endswith(".npz"):
        return _within(share, _arrays(file, schema, keys))
    if framing.is_tfrecord(file):
        return _within(share, _records(file, signature, keys))
    if "ubyte" in name.rpartition("/")[2] and len(schema.features) == 1 and not keys:
        return _within(share, _images(file, schema))
    hints = Hints.of(schema.table) if schema.table else Hints({}, list(schema.raw_features()))
    opened = open_table(file, hints)
    if isinstance(opened, JsonTable):
        return _within(share, json_lines.file_requests(opened, schema, keys))
    if spans := share.spans(opened):
        return table_requests(opened, schema, keys, spans)
    return _within(share, table_requests(opened, schema, keys))


def _within(share: Share, whole: Iterator[Request]) -> Iterator[Request]:
    """Picks a share's rows out of those of a whole file."""
    before = 0.0
    for request in whole:
        first = next(iter(request.inputs.values()))
        rows = len(first.lengths if isinstance(first, Ragged) else first)
        kept, before = share.kept(rows, before, request.progress), request.progress
        # Even with no rows, one gives the output its columns.
        if kept.start < kept.stop or share.is_passed(before) or before == 1:
            yield request._replace(kept=kept)
        if share.is_passed(before):
            return


def _lines(file: File, schema: Schema, keys: Sequence[str]) -> Iterator[Request]:
    with file.open() as stream:
        for lines in json_lines.line_groups(stream.read):
            request = json_lines.request(lines, schema, keys)
            yield request._replace(progress=stream.tell() / file.size)


def table_requests(
    opened: TableFile, schema: Schema, keys: Sequence[str], read: Sequence[Span] = (WHOLE,)
) -> Iterator[Request]:
    if schema.table:
        locate_columns(opened, schema.table, schema.table.inputs)
    names = opened.unique_names
    found = opened.indices = {name: index for index, name in enumerate(names)} | opened.indices
    for key in (key for key in keys if key not in found):
        if not (key.isdecimal() and int(key) < len(names)):
            raise _no_key(opened.source, key, names)
        found[key] = int(key)
    spans = {}
    if not schema.table:
        copied = {found[key] for key in keys if key not in schema.features}
        spans = _spans(opened, schema, [name for name in names if found[name] not in copied])
    findings, last, rows = Findings(), None, 0
    for last in (
        block for span in read for block in opened.blocks(span, findings, keep_empty=True)
    ):
        inputs = {c.name: ColumnValues(last, c).raw() for c in opened.table.inputs}
        for name, span in spans.items():
            feature = schema.features[name]
            if feature.dtype == "string":
                columns = [np.array(cells.text(last.columns[found[n]], ())) for n in span]
            else:
                columns = [_complete(last, n) for n in span]
            inputs[name] = np.stack(columns, 1).reshape(-1, *feature.shape)  # type: ignore[arg-type]
        copies = {key: last.columns[found[key]] for key in keys}
        rows += len(last)
        yield Request(inputs, copies, last.progress)
    # It says whatever would upset a join of the input and the output by position.
    findings.count(ANSWERED, rows - findings.outcomes.get(ANSWERED_EMPTY, 0))
    if findings.spanning or findings.outcomes.keys() - {ANSWERED}:
        _log.warning("%s", findings.summary([opened.source]))
    for name in opened.absent:
        _log.warning("%s has no column %r, so its rows have no value there.", opened.path, name)
    if last and (doubt := total_row_warning(last)):
        _log.warning("%s", doubt)


def _spans(opened: TableFile, schema: Schema, names: list[str]) -> dict[str, list[str]]:
    """For a model that was not trained on a table: the columns that hold each feature."""
    features = schema.features
    if all(name in names and not feature.shape for name, feature in features.items()):
        return {name: [name] for name in features}
    (name, feature), *others = features.items()
    size = 0 if feature.is_sequence else math.prod(feature.shape)  # type: ignore[type-var,arg-type]
    if not others and size and len(names) - size in (0, 1):
        labelled = [column for column in names if column.lower() in ("label", "class", "target")]
        return {name: [column for column in names if column not in labelled[:1]][:size]}
    wanted = ", ".join(f"{name}{list(feature.shape)}" for name, feature in features.items())
    raise DataError(
        f"{opened.path} has {len(names)} columns, and the model takes {wanted}. Give a column for "
        "each value, or use JSON lines, .npz or TFRecord."
    )


def _complete(block: CellBlock, name: str) -> np.ndarray:
    found = ColumnValues(block, Column(name=name, type="number")).numbers()
    if (missing := np.isnan(found)).any():
        raise DataError(
            f"{block.place(int(missing.argmax()))}, has no value in column {name!r}. Fill it in."
        )
    return found


def _arrays(file: File, schema: Schema, keys: Sequence[str]) -> Iterator[Request]:
    raw = schema.raw_features()
    with open_archive(file) as archive:
        columns = {n: archive.feature(n) for n in raw} if schema.table else without_lengths(raw)
        columns = {key: archive.feature(key) for key in keys} | columns
        total, done = archive.rows(list(columns)), 0
        for chunk in archive.chunks(columns, {}):
            inputs = {}
            for name, found in chunk.items():
                if isinstance(found, Ragged):
                    inputs[name + LENGTH_SUFFIX] = found.lengths
                    found = found.padded("" if columns[name].dtype == "string" else 0)
                inputs[name] = found
            done += len(next(iter(inputs.values())))
            copies = {key: inputs[key].tolist() for key in keys}
            if table := schema.table:
                listed = {name: _listed(values) for name, values in inputs.items()}
                yield Request(_cells(file, table, listed.__getitem__), copies, done / total)
            else:
                yield Request(inputs, copies, done / total)


def _listed(array: np.ndarray) -> list[object]:
    """A float32 stays one, so that it is spelt as it was meant."""
    if array.ndim > 1:
        return list(map(_listed, array))
    return list(array) if array.dtype.kind == "f" else array.tolist()


def _cells(file: File, table: Table, found: Callable[[str], Sequence[object]]) -> Chunk:
    try:
        return {c.name: objects.raw(found(c.name), c, table) for c in table.inputs}
    except ValueError as error:
        raise DataError(f"{file.path} cannot be used: {error}.") from None


def _images(file: File, schema: Schema) -> Iterator[Request]:
    ((name, feature),) = schema.features.items()
    total, done = idx.read_header(file).rows, 0
    for images in idx.read_rows(file, 2048):
        done += len(images)
        if images.shape[1:] != feature.shape:
            raise DataError(
                f"{file.path} holds arrays of shape {images.shape[1:]}, and the model takes "
                f"{feature.shape}. Give a file like the one that it was trained on."
            )
        yield Request({name: images}, {}, done / total)


def _records(file: File, signature: Signature, keys: Sequence[str]) -> Iterator[Request]:
    for block in framing.blocks(file, framing.CorruptRecords(0, "Write the file again.")):
        rows = range(len(block.records))
        copies = {key: [_record_key(file, block, row, key) for row in rows] for key in keys}
        yield Request(_parsed(file, block, signature), copies, block.progress)


def _parsed(file: File, block: framing.RecordBlock, signature: Signature) -> Chunk:
    """TensorFlow's parser is quick, but takes each key in one type, and pads lists."""
    table = signature.schema.table
    if table is None:
        return signature.parse(block.records)
    if not any(column.type == "list" for column in table.inputs):
        with contextlib.suppress(DataError):
            return signature.parse(block.records)
    records = [inspection.decode(block, index) for index in range(len(block.records))]
    lists = {column.name for column in table.inputs if column.type == "list"}
    return _cells(
        file, table, lambda n: [inspection.cell(r, n, is_list=n in lists) for r in records]
    )


def _record_key(file: File, block: framing.RecordBlock, index: int, key: str) -> object:
    stored = inspection.decode(block, index).context.feature
    if key not in stored:
        raise _no_key(file, key, sorted(stored))
    return next(iter(inspection.values(stored[key])), None)


def _no_key(file: File, key: str, names: Sequence[str]) -> ConfigError:
    return ConfigError(
        f"--key is {key!r}, but {file.path} has {', '.join(names[:50])}. Give one of them."
        + suggestion(key, names)
    )
