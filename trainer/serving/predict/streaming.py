"""Carries rows from files or standard input to the output, in order and in bounded memory."""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
import tqdm

from trainer.diagnostics.data import UnseenValues, raw_values
from trainer.errors import DataError
from trainer.schema import Schema
from trainer.serving.predict import inputs, json_lines, outputs
from trainer.serving.predict.shares import Shard, Share, shares
from trainer.serving.predict.signature import Request, Signature
from trainer.sources.files import File, NoRows
from trainer.sources.tables.audit import SpellingCheck

_log = logging.getLogger(__name__)


def predict_files(
    signature: Signature,
    files: Sequence[File],
    output: str | None,
    keys: Sequence[str],
    shard: Shard | None = None,
) -> None:
    own = list(shares(files, shard or Shard()))
    unseen, spellings = UnseenValues(signature.schema), SpellingCheck()
    with outputs.writer_for(output, files, signature.schema) as writer:
        for request in with_progress(own, signature, keys, is_on_screen=output is None):
            found, kept = signature.predict(request.inputs, signature.verdicts), request.kept
            writer.write(*({n: v[kept] for n, v in each.items()} for each in (found, request.keys)))
            unseen.add_raw(request.inputs)
            _check_spellings(spellings, signature.schema, request)
        if not (writer.rows or shard):
            raise DataError(f"{files[0].path} has no rows. Give --input a file that has some.")
    for doubt in unseen.warnings("the input"):
        _log.warning("%s", doubt)
    _log.info("Predicted %s rows%s.", f"{writer.rows:,}", f" into {output}" if output else "")


def with_progress(
    own: Sequence[Share], signature: Signature, keys: Sequence[str], *, is_on_screen: bool
) -> Iterator[Request]:
    """Reads some shares under a progress bar, unless the rows would be mixed up with it."""
    hidden = not sys.stderr.isatty() or (is_on_screen and sys.stdout.isatty())
    total, done = sum(share.stop - share.start for share in own), 0
    with tqdm.tqdm(total=total, unit="B", unit_scale=True, disable=hidden, leave=False) as bar:
        for share in own:
            with contextlib.suppress(NoRows):
                for request in inputs.requests(share, signature, keys):
                    yield request
                    reached = min(int(request.progress * share.file.size), share.stop)
                    bar.update(max(done + reached - share.start - bar.n, 0))
            done += share.stop - share.start


def answer_lines(newest: Callable[[], Signature], output: str | None, keys: Sequence[str]) -> None:
    """Answers each JSON line on standard input, from the model that is `newest` when it comes.

    A line that cannot be used is answered with its error, and makes the command fail at the end.
    """
    failures, spellings = 0, SpellingCheck()
    with outputs.opened(output) as stream:
        for group in json_lines.line_groups(lambda size: os.read(0, size)):
            signature, pending = newest(), [group]
            writer = outputs.JsonWriter(stream, signature.schema)
            while pending:
                lines = pending.pop()
                try:
                    request = json_lines.request(lines, signature.schema, keys)
                    writer.write(
                        signature.predict(request.inputs, signature.verdicts), request.keys
                    )
                    _check_spellings(spellings, signature.schema, request)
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
