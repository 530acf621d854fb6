"""Carries rows from files or standard input to the output, in order and in bounded memory."""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence

import tqdm

from trainer.doubts.unseen import Unseen
from trainer.errors import ConfigError, DataError
from trainer.serving.predict import inputs, json_lines, outputs
from trainer.serving.predict.predictor import Predictor
from trainer.sources.files import File, NoRows

_log = logging.getLogger(__name__)


def predict_files(
    predictor: Predictor, files: Sequence[File], output: str | None, key: str | None
) -> None:
    if output and os.path.realpath(output) in (os.path.realpath(file.path) for file in files):
        raise ConfigError(f"--output, {output}, is also the input. Give another name.")
    as_json = bool(output and output.lower().endswith(json_lines.SUFFIXES))
    # A bar would be mixed up with rows that go to the same terminal.
    hidden = not sys.stderr.isatty() or (output is None and sys.stdout.isatty())
    total, done = sum(file.size for file in files), 0
    bar = tqdm.tqdm(total=total, unit="B", unit_scale=True, disable=hidden, leave=False)
    unseen = Unseen(predictor.schema)
    with outputs.opened(output) as stream, bar:
        writer = outputs.Writer(stream, as_json, key, predictor.schema)
        for file in files:
            with contextlib.suppress(NoRows):
                for request in _requests(file, predictor, key):
                    writer.write(predictor.predict(request.inputs), request.keys)
                    unseen.add_raw(request.inputs)
                    bar.update(done + int(request.progress * file.size) - bar.n)
            done += file.size
        if not writer.rows:
            raise DataError(f"{files[0].path} has no rows. Give --input a file that has some.")
    for doubt in unseen.doubts("the input"):
        _log.warning("%s", doubt)
    _log.info("Predicted %s rows%s.", f"{writer.rows:,}", f" into {output}" if output else "")


def answer_lines(predictor: Predictor, output: str | None, key: str | None) -> int:
    """A line that cannot be used is answered with its error. Returns how many there were."""
    failures = 0
    with outputs.opened(output) as stream:
        writer = outputs.Writer(stream, True, key, predictor.schema)
        for group in json_lines.line_groups(json_lines.read_standard_input):
            pending = [group]
            while pending:
                lines = pending.pop()
                try:
                    request = json_lines.request(lines, predictor.schema, key)
                    writer.write(predictor.predict(request.inputs), request.keys)
                except DataError as error:
                    if len(lines) > 1:
                        pending += [lines[len(lines) // 2 :], lines[: len(lines) // 2]]
                        continue
                    failures += 1
                    stream.write(json.dumps({"error": str(error)}).encode() + b"\n")
                    stream.flush()
    return failures


def _requests(file: File, predictor: Predictor, key: str | None) -> Iterator[inputs.Request]:
    if not file.path.lower().endswith(json_lines.SUFFIXES):
        yield from inputs.requests(file, predictor, key)
        return
    with file.open() as stream:
        for lines in json_lines.line_groups(stream.read):
            request = json_lines.request(lines, predictor.schema, key)
            yield inputs.Request(request.inputs, request.keys, stream.tell() / file.size)
