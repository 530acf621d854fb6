"""Takes a run back to before some data, or to a restore point."""

from absl import flags as absl_flags

from trainer.base.quiet import import_tensorflow, quiet_tensorflow
from trainer.cli import flags
from trainer.coordination.exclusion import alone
from trainer.errors import ConfigError
from trainer.run.migrations import open_run

SHARED = (flags.TRAIN_DIR,)
WITHOUT = absl_flags.DEFINE_multi_string(
    "without", [], "A file, a folder or a part whose training is to be undone. Repeatable."
)
TO = absl_flags.DEFINE_integer("to", None, "The step of a restore point, as history lists them.")


def run() -> None:
    if TO.value is None and not WITHOUT.value:
        raise ConfigError("Give --without=FILE or --to=STEP. `history` lists what there is.")
    run_dir = open_run(flags.train_dir())
    run_dir.require_record()
    import_tensorflow()
    from trainer.run.rollback import roll_back

    with alone(run_dir), quiet_tensorflow():
        print("\n".join(roll_back(run_dir, TO.value, WITHOUT.value)))
