"""Exports made from given weights, with no training."""

import tensorflow as tf

import trainer
from trainer.checkpoints.bundle import Reader
from trainer.checkpoints.checkpoint import Chain, Checkpoint
from trainer.pipeline.plan import Position
from trainer.run.directory import RunDir
from trainer.serving.export import export_model
from trainer.serving.following import Follower
from trainer.serving.predict.signature import Signature, claim_devices


def export(folder, model, schema, weights, scheme=""):
    prefix, config = str(folder / "model.ckpt-7"), tf.compat.v1.ConfigProto()
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=list(weights),
        shape_and_slices=[""] * len(weights),
        tensors=[tf.constant(value) for value in weights.values()],
    )
    chain = Chain(Checkpoint(prefix, Position(7), Reader(prefix).tensors))
    root = f"{scheme}{folder}/export"
    return export_model(model=model, schema=schema, seed=0, chain=chain, config=config, root=root)


def loaded_signature(train_dir, name=None):
    """A signature of a run's newest model, as `predict` loads it."""
    follower = Follower(RunDir(str(train_dir)), claim_devices(trainer.Devices()))
    return Signature(follower.require_newest(), name)
