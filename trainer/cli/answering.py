"""What the commands that answer from an export share: `predict`, `recommend` and `serve`."""

import dataclasses
import os
import signal
import sys
from typing import TYPE_CHECKING

from trainer.cli import flags, startup
from trainer.config.text import COMMAND_LINE, ConfigText
from trainer.errors import ConfigError
from trainer.run.directory import RunDir
from trainer.schema import Schema

if TYPE_CHECKING:
    from trainer.serving.following import Follower


def given_run() -> RunDir:
    # As an exception, so that a half-written output is removed.
    signal.signal(signal.SIGTERM, _interrupt)
    run_dir = RunDir(flags.train_dir())
    run_dir.require_record()
    return run_dir


def follower_of(run_dir: RunDir) -> "Follower":
    """Loads TensorFlow, and claims the devices that the run and the command ask for."""
    devices = startup.devices_for_run(run_dir)
    from trainer.serving.following import Follower
    from trainer.serving.predict.signature import claim_devices

    return Follower(run_dir, claim_devices(devices))


def given_options(*, has_table: bool) -> dict[str, object]:
    """The command's settings for how its files are written. Any other but Devices is refused."""
    from trainer.sources.tables.settings import Options

    given: dict[str, object] = {}
    text = ConfigText([*flags.GIN_FILES.value, os.devnull], flags.bindings())
    for binding in text.bindings:
        selector = binding.selector.removeprefix("trainer.")
        is_for_reading = binding.parameter in (*Options.__annotations__, "missing")
        if selector == "TableSource" and is_for_reading and has_table:
            given[binding.parameter] = text.resolve(binding.value)
        elif selector != "Devices" and binding.parameter and binding.place == COMMAND_LINE:
            raise ConfigError(
                f"{binding.name} has no effect on this command, which runs the export as it is. It "
                "takes only Devices, and TableSource's settings for how files are written."
            )
    return given


def with_reading_options(schema: Schema, run_dir: RunDir) -> Schema:
    """An export's schema, with the run's settings for how files are written, and the command's."""
    from trainer.sources.tables import settings
    from trainer.sources.tables.settings import checked_marks, checked_options

    given = given_options(has_table=bool(schema.table))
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
