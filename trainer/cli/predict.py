"""Predicts from the export: one output row for each input row, in order."""

import dataclasses
import os
import signal
import sys

from absl import flags as absl_flags

from trainer.base.quiet import quiet_tensorflow
from trainer.cli import flags, startup
from trainer.config.text import COMMAND_LINE, ConfigText
from trainer.errors import ConfigError
from trainer.run.directory import RunDir
from trainer.schema import Schema
from trainer.sources import files as data_files

SHARED = (flags.TRAIN_DIR, flags.INPUT, flags.OUTPUT, flags.KEYS, *flags.GIN)
SIGNATURE = absl_flags.DEFINE_string("signature", None, "One of the model's own signatures.")


def run() -> None:
    # As an exception, so that a half-written output is removed.
    signal.signal(signal.SIGTERM, _interrupt)
    run_dir = RunDir(flags.train_dir())
    run_dir.require_record()
    files = None
    if flags.INPUT.value is not None:
        files = data_files.find(data_files.patterns("--input", flags.INPUT.value))
    data_files.refuse_logged_tables(files or ())
    devices = startup.devices_for_run(run_dir)
    from trainer.serving.predict import streaming
    from trainer.serving.predict.predictor import Predictor

    with quiet_tensorflow():
        predictor = Predictor(run_dir, devices, SIGNATURE.value)
        predictor.schema = _with_reading_options(predictor.schema, run_dir)
        if files:
            streaming.predict_files(predictor, files, flags.OUTPUT.value, flags.KEYS.value)
        else:
            streaming.answer_lines(predictor, flags.OUTPUT.value, flags.KEYS.value)


def _with_reading_options(schema: Schema, run_dir: RunDir) -> Schema:
    """An export's schema, with the run's settings for how files are written, and the command's."""
    from trainer.sources.tables import settings
    from trainer.sources.tables.settings import checked_marks, checked_options

    given: dict[str, object] = {}
    text = ConfigText([*flags.GIN_FILES.value, os.devnull], flags.bindings())
    for binding in text.bindings:
        selector = binding.selector.removeprefix("trainer.")
        is_for_reading = binding.parameter in (*settings.Options.__annotations__, "missing")
        if selector == "TableSource" and is_for_reading and schema.table:
            given[binding.parameter] = text.resolve(binding.value)
        elif selector != "Devices" and binding.parameter and binding.place == COMMAND_LINE:
            raise ConfigError(
                f"{binding.name} has no effect on predict, which runs the export as it is. It "
                "takes only Devices, and TableSource's settings for how files are written."
            )
    run_table = run_dir.require_record().schema.table
    if not (schema.table and run_table):
        return schema
    table = schema.table
    if "missing" in given:
        table = settings.with_further_marks(table, checked_marks(given.pop("missing")))  # type: ignore[arg-type]
    options = {**run_table.options, **checked_options(**given)}  # type: ignore[arg-type]
    return dataclasses.replace(schema, table=dataclasses.replace(table, options=options))


def _interrupt(number: int, frame: object) -> None:
    sys.exit(128 + number)
