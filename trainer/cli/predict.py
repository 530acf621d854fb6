"""Predicts from the export: one output row for each input row, in order."""

import signal
import sys

from absl import flags as absl_flags

from trainer.base.quiet import quiet_tensorflow
from trainer.cli import assembly, flags
from trainer.errors import DataError
from trainer.run.directory import RunDir
from trainer.sources import files as data_files

SHARED = (flags.TRAIN_DIR, *flags.GIN)
INPUT = absl_flags.DEFINE_string(
    "input", None, "A file, folder or glob. Without it, answers JSON lines on standard input."
)
OUTPUT = absl_flags.DEFINE_string(
    "output", None, "A CSV file, or JSON lines if it ends in .jsonl. Default: standard output."
)
KEY = absl_flags.DEFINE_string("key", None, "A column of the input to copy into the output.")
SIGNATURE = absl_flags.DEFINE_string("signature", None, "One of the model's own signatures.")


def run() -> None:
    # As an exception, so that a half-written output is removed.
    signal.signal(signal.SIGTERM, _interrupt)
    run_dir = RunDir(flags.train_dir())
    run_dir.require_record()
    files = (
        None
        if INPUT.value is None
        else data_files.find(data_files.patterns("--input", INPUT.value))
    )
    devices = assembly.devices_of(run_dir)
    from trainer.serving.predict import streaming
    from trainer.serving.predict.predictor import Predictor

    with quiet_tensorflow():
        predictor = Predictor(run_dir, devices, SIGNATURE.value)
        if files:
            streaming.predict_files(predictor, files, OUTPUT.value, KEY.value)
        elif failures := streaming.answer_lines(predictor, OUTPUT.value, KEY.value):
            raise DataError(f"{failures:,} lines could not be used. The answer to each says why.")


def _interrupt(number: int, frame: object) -> None:
    sys.exit(128 + number)
