"""Writes a keyed table's vectors, for the keys in a file."""

from absl import flags as absl_flags

from trainer.base.quiet import import_tensorflow, quiet_tensorflow
from trainer.cli import flags
from trainer.coordination.exclusion import settle
from trainer.errors import ConfigError
from trainer.run.migrations import open_run

SHARED = (flags.TRAIN_DIR, flags.CHECKPOINT, flags.INPUT, flags.KEYS, flags.OUTPUT)
TABLE = absl_flags.DEFINE_string("table", None, "The name of a keyed table, as status lists them.")


def run() -> None:
    table, given, output = TABLE.value, flags.INPUT.value, flags.OUTPUT.value
    if not (table and given and output and len(flags.KEYS.value) == 1):
        raise ConfigError("Give --table, --input, one --key and --output.")
    if not output.endswith(".parquet"):
        raise ConfigError(f"--output is {output!r}. Give a file that ends in .parquet.")
    run_dir = open_run(flags.train_dir())
    run_dir.require_record()
    settle(run_dir)
    files = flags.data_files("input", given)
    import_tensorflow()
    from trainer.checkpoints.checkpoint import Chain
    from trainer.roles.on_demand import with_checkpoint
    from trainer.serving.vectors import write_vectors

    def write(chain: Chain) -> None:
        write_vectors(chain, run_dir.require_record(), table, files, flags.KEYS.value[0], output)

    with quiet_tensorflow():
        with_checkpoint(run_dir, flags.CHECKPOINT.value, write)
