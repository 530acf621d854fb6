"""Exports made from given weights, with no training."""

import numpy as np
import tensorflow as tf

from trainer.export import export_model


def write_checkpoint(folder, weights, step=7):
    prefix = str(folder / f"model.ckpt-{step}")
    tensors = {**weights, "global_step": np.int64(step)}
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=[tf.constant(value) for value in tensors.values()],
    )
    return prefix


def export(folder, model, schema, weights):
    checkpoint = write_checkpoint(folder, weights)
    return export_model(
        model=model, schema=schema, checkpoint=checkpoint, train_dir=str(folder), seed=0
    )
