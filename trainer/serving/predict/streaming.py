"""Carries rows from files or standard input to the output, in order and in bounded memory."""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Sequence

import pyarrow as pa
import tqdm

from trainer.diagnostics.data import UnseenValues, raw_values
from trainer.errors import DataError
from trainer.schema import Schema
from trainer.serving.predict import inputs, json_lines, outputs
from trainer.serving.predict.predictor import Predictor, Request
from trainer.sources.files import File, NoRows
from trainer.sources.tables.audit import SpellingCheck

_log = logging.getLogger(__name__)


def predict_files(
    predictor: Predictor, files: Sequence[File], output: str | None, keys: Sequence[str]
) -> None:
    as_json = bool(output and output.lower().endswith(json_lines.SUFFIXES))
    # A bar would be mixed up with rows that go to the same terminal.
    hidden = not sys.stderr.isatty() or (output is None and sys.stdout.isatty())
    total, done = sum(file.size for file in files), 0
    bar = tqdm.tqdm(total=total, unit="B", unit_scale=True, disable=hidden, leave=False)
    unseen, spellings = UnseenValues(predictor.schema), SpellingCheck()
    with outputs.opened(output, files) as stream, bar:
        writer = outputs.Writer(stream, as_json, predictor.schema)
        for file in files:
            with contextlib.suppress(NoRows):
                for request in inputs.requests(file, predictor, keys):
                    writer.write(predictor.predict(request.inputs), request.keys)
                    unseen.add_raw(request.inputs)
                    _check_spellings(spellings, predictor.schema, request)
                    bar.update(done + int(request.progress * file.size) - bar.n)
            done += file.size
        if not writer.rows:
            raise DataError(f"{files[0].path} has no rows. Give --input a file that has some.")
    for doubt in unseen.warnings("the input"):
        _log.warning("%s", doubt)
    _log.info("Predicted %s rows%s.", f"{writer.rows:,}", f" into {output}" if output else "")


def answer_lines(predictor: Predictor, output: str | None, keys: Sequence[str]) -> None:
    """Answers each JSON line on standard input.

    A line that cannot be used is answered with its error, and makes the command fail at the end.
    """
    failures, spellings = 0, SpellingCheck()
    with outputs.opened(output) as stream:
        writer = outputs.Writer(stream, True, predictor.schema)
        for group in json_lines.line_groups(lambda size: os.read(0, size)):
            pending = [group]
            while pending:
                lines = pending.pop()
                try:
                    request = json_lines.request(lines, predictor.schema, keys)
                    writer.write(predictor.predict(request.inputs), request.keys)
                    _check_spellings(spellings, predictor.schema, request)
                except DataError as error:
                    if len(lines) > 1:
                        pending += [lines[len(lines) // 2 :], lines[: len(lines) // 2]]
                        continue
                    failures += 1
                    stream.write(json.dumps({"error": str(error)}).encode() + b"\n")
                    stream.flush()
    if failures:
        raise DataError(f"{failures:,} lines could not be used. The answer to each says why.")


def _check_spellings(spellings: SpellingCheck, schema: Schema, request: Request) -> None:
    """Warns, once for each column, of an unseen value that nearly matches a known one."""
    for column in schema.table.inputs if schema.table else ():
        if column.type in ("category", "list") and column.name not in spellings.warnings:
            # A record's bytes need not be text.
            with contextlib.suppress(pa.ArrowInvalid):
                words = pa.array(raw_values(request.inputs[column.name], column), pa.string())
                spellings.add(column, words, "The input")
            if column.name in spellings.warnings:
                _log.warning("%s", spellings.warnings[column.name])
