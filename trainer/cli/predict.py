"""Predicts from the export: one output row for each input row, in order."""

import functools

from absl import flags as absl_flags

from trainer.base.quiet import quiet_tensorflow
from trainer.cli import answering, flags
from trainer.errors import ConfigError

SHARED = (flags.TRAIN_DIR, flags.INPUT, flags.OUTPUT, flags.KEYS, *flags.GIN)
SIGNATURE = absl_flags.DEFINE_string("signature", None, "One of the model's own signatures.")
SHARD = absl_flags.DEFINE_string("shard", None, "I/N: only the I-th of N shares, counting from 0.")


def run() -> None:
    run_dir, given, output = answering.given_run(), flags.INPUT.value, flags.OUTPUT.value
    files = None if given is None else flags.data_files("input", given)
    if not files and (SHARD.present or (output or "").lower().endswith(".parquet")):
        raise ConfigError("--shard and Parquet output are for files. Give --input.")
    follower = answering.follower_of(run_dir)
    from trainer.serving.loaded import LoadedExport
    from trainer.serving.predict import streaming
    from trainer.serving.predict.shares import Shard
    from trainer.serving.predict.signature import Signature

    @functools.lru_cache(1)
    def signature_of(model: LoadedExport) -> Signature:
        signature = Signature(model, SIGNATURE.value)
        signature.schema = answering.with_reading_options(signature.schema, run_dir)
        return signature

    def newest() -> Signature:
        follower.poll()
        return signature_of(follower.model)

    shard = None if SHARD.value is None else Shard.parse(SHARD.value)
    with quiet_tensorflow():
        signature = signature_of(follower.require_newest())
        if files:
            streaming.predict_files(signature, files, output, flags.KEYS.value, shard)
        else:
            del signature
            streaming.answer_lines(newest, output, flags.KEYS.value)
