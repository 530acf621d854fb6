"""Reads files of any supported kind as blocks of an export's inputs."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from trainer.errors import ConfigError, DataError, suggestion
from trainer.schema import LENGTH_SUFFIX, Column, Schema, Table
from trainer.serving.predict import objects
from trainer.serving.predict.predictor import Predictor
from trainer.sources import idx
from trainer.sources.archives import open_archive
from trainer.sources.cache.rows import Chunk, Ragged
from trainer.sources.files import File
from trainer.sources.records import examples, framing, inspection
from trainer.sources.tables import cells, values
from trainer.sources.tables.formats import open_table
from trainer.sources.tables.reading import CellBlock, TableFile, omissions

_log = logging.getLogger(__name__)
_NO_TABLE = Table(columns=(), rows=0, has_header=False, missing=cells.MISSING)


@dataclasses.dataclass(frozen=True)
class Request:
    """Rows to predict. `progress` is the share of their file that has been read."""

    inputs: Chunk
    keys: Sequence[object] | None = None
    progress: float = 0.0


def requests(file: File, predictor: Predictor, key: str | None) -> Iterator[Request]:
    schema = predictor.schema
    if file.path.lower().endswith(".npz"):
        return _arrays(file, schema, key)
    if framing.is_tfrecord(file):
        return _records(file, predictor, key)
    if "ubyte" in file.path.rpartition("/")[2] and len(schema.features) == 1 and not key:
        return _images(file, schema)
    return _table(file, schema, key)


def _table(file: File, schema: Schema, key: str | None) -> Iterator[Request]:
    table = schema.table or _NO_TABLE
    known = [c.name for c in table.columns if table.has_header] or list(schema.raw_features())
    opened = open_table(file, table.options, known)
    names = values.names_of(opened)
    places = values.locate(opened, table, table.inputs) if schema.table else {}
    found = {**{name: index for index, name in enumerate(names)}, **places}
    if key is not None and key not in found:
        if not (key.isdecimal() and int(key) < len(names)):
            raise _no_key(file, key, names)
        found[key] = int(key)
    spans = (
        {}
        if schema.table
        else _spans(opened, schema, [n for n in names if found[n] != found.get(key or "")])
    )
    for block in opened.blocks():
        inputs = {c.name: values.raw(block, places[c.name], c, table) for c in table.inputs}
        for name, span in spans.items():
            feature = schema.features[name]
            if feature.dtype == "string":
                columns = [np.array(cells.text(block.columns[found[n]], ())) for n in span]
            else:
                columns = [_complete(block, found[n], n) for n in span]
            inputs[name] = np.stack(columns, 1).reshape(-1, *feature.shape)  # type: ignore[arg-type]
        keys = None if key is None else block.columns[found[key]].to_pylist()
        keys = keys and [cell.strip() if isinstance(cell, str) else cell for cell in keys]
        yield Request(inputs, keys, opened.bytes_read / file.size)
    if said := omissions(opened.notes):
        _log.warning("%s: %s.", file.path, said)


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


def _complete(block: CellBlock, place: int, name: str) -> np.ndarray:
    found = values.numbers(block, place, Column(name=name, type="number"), _NO_TABLE)
    if (missing := np.isnan(found)).any():
        raise DataError(f"{block.place(int(missing.argmax()))}, has no {name}. Fill it in.")
    return found


def _arrays(file: File, schema: Schema, key: str | None) -> Iterator[Request]:
    raw = schema.raw_features()
    with open_archive(file) as archive:
        columns = (
            {n: archive.feature(n) for n in raw} if schema.table else examples.without_lengths(raw)
        )
        if key is not None:
            columns = {key: archive.feature(key), **columns}
        total, done = archive.rows(list(columns)), 0
        for chunk in archive.chunks(columns, {}):
            inputs = {}
            for name, found in chunk.items():
                if isinstance(found, Ragged):
                    inputs[name + LENGTH_SUFFIX] = found.lengths
                    found = found.padded("" if columns[name].dtype == "string" else 0)
                inputs[name] = found
            done += len(next(iter(inputs.values())))
            keys = None if key is None else inputs[key].tolist()
            if table := schema.table:
                yield Request(_cells(file, table, lambda n: _listed(inputs[n])), keys, done / total)  # noqa: B023
            else:
                yield Request(inputs, keys, done / total)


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
    chunks = idx.chunks(file, 2048)
    total, done = next(chunks), 0
    for images in chunks:
        done += len(images)
        if images.shape[1:] != feature.shape:
            raise DataError(
                f"{file.path} holds arrays of shape {images.shape[1:]}, and the model takes "
                f"{feature.shape}. Give a file like the one that it was trained on."
            )
        yield Request({name: images}, progress=done / total)


def _records(file: File, predictor: Predictor, key: str | None) -> Iterator[Request]:
    for block in framing.blocks(file, framing.Damage(0, "Write the file again.")):
        keys = (
            None
            if key is None
            else [_record_key(file, block, i, key) for i in range(len(block.records))]
        )
        yield Request(_parsed(file, block, predictor), keys, block.progress)


def _parsed(file: File, block: framing.RecordBlock, predictor: Predictor) -> Chunk:
    """TensorFlow's parser is quick, but takes each key in one type, and pads lists."""
    table = predictor.schema.table
    if table is None:
        return predictor.parse(block.records)
    if not any(column.type == "list" for column in table.inputs):
        with contextlib.suppress(DataError):
            return predictor.parse(block.records)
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
