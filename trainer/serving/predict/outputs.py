"""Writes predictions as CSV or JSON lines."""

import contextlib
import csv
import io
import json
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from trainer import storage
from trainer.errors import ConfigError
from trainer.schema import Schema, output_name
from trainer.sources.files import File

# A spreadsheet would run a cell that starts like this.
_FORMULA = re.compile(r"[=@\t\r]|[-+](?![\d.]+([eE][-+]?\d+)?$).", re.DOTALL)


class Writer:
    """Writes rows to a stream. `schema` names the classes."""

    def __init__(self, stream: IO[bytes], as_json: bool, schema: Schema) -> None:
        self._stream, self._as_json = stream, as_json
        self._classes = {
            output_name(name, "probabilities"): label.classes
            for name, label in schema.all_labels.items()
        }
        self.rows = 0

    def write(
        self, outputs: Mapping[str, np.ndarray], keys: Mapping[str, Sequence[object]]
    ) -> None:
        columns: dict[str, list[Any]] = {}
        for name, values in outputs.items():
            width = math.prod(values.shape[1:])
            classes = self._classes.get(name) or ()
            named = width == len(classes)
            parts = classes if named else range(width)
            if values.ndim == 1 or (self._as_json and not named):
                columns[name] = _listed(values)
            elif self._as_json:
                columns[name] = [dict(zip(parts, row, strict=True)) for row in _listed(values)]
            else:
                stem = re.sub("(^|/)probabilities$", r"\1probability", name)
                flat = _listed(values.reshape(len(values), -1).T)
                columns.update({f"{stem}_{p}": part for p, part in zip(parts, flat, strict=True)})
        copies = {
            f"input_{name}" if name in columns else name: [_plain(cell) for cell in cells]
            for name, cells in keys.items()
        }
        columns = copies | columns
        self._stream.write((self._json if self._as_json else self._csv)(columns).encode())
        self._stream.flush()
        self.rows += len(next(iter(columns.values())))

    def _json(self, columns: Mapping[str, list[Any]]) -> str:
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        return "".join(json.dumps(row, default=str) + "\n" for row in rows)

    def _csv(self, columns: Mapping[str, list[Any]]) -> str:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        if not self.rows:
            writer.writerow(map(_as_text, columns))
        guarded = (c if isinstance(c[0], float) else map(_as_text, c) for c in columns.values())
        writer.writerows(zip(*guarded, strict=True))
        return text.getvalue()


@contextlib.contextmanager
def opened(path: str | None, inputs: Sequence[File] = ()) -> Iterator[IO[bytes]]:
    """Standard output, or a file that appears only once it is complete, and is none of `inputs`."""
    if path is None:
        yield sys.stdout.buffer
        return
    if os.path.realpath(path) in (os.path.realpath(file.path) for file in inputs):
        raise ConfigError(f"--output, {path}, is also the input. Give another name.")
    try:
        with storage.writer(path) as stream:
            yield stream
    except OSError as error:
        raise ConfigError(
            f"Cannot write {path}: {error.strerror or error}. Give an --output that is a file in "
            "a writable folder with free space."
        ) from None


def _as_text(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    # The csv module quotes a carriage return only where lines end in one.
    return ("'" + cell if _FORMULA.match(cell) else cell).replace("\r\n", "\n").replace("\r", "\n")


def _plain(value: object) -> object:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _listed(values: np.ndarray) -> list[Any]:
    if values.dtype == np.float32:
        # By way of text, or 0.1 would be written as 0.10000000149011612.
        values = values.astype(str).astype(np.float64)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        values = np.where(np.isfinite(values), values, None)  # type: ignore[call-overload]
    listed: list[Any] = (
        np.frompyfunc(_plain, 1, 1)(values) if values.dtype == object else values
    ).tolist()
    return listed
