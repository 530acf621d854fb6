"""Rewrites the ops of a model whose results would differ after a restart."""

from collections.abc import Iterable

import tensorflow as tf

from trainer.base import tf_private
from trainer.base.graphs import on_host
from trainer.model import Context
from trainer.variables.changes import ordered_sum

# Each stateful op's stateless form, and the names of its inputs and attributes.
_STATELESS = {
    "RandomUniform": ("StatelessRandomUniform", ["shape"], ["dtype"]),
    "RandomStandardNormal": ("StatelessRandomNormal", ["shape"], ["dtype"]),
    "TruncatedNormal": ("StatelessTruncatedNormal", ["shape"], ["dtype"]),
    "RandomUniformInt": ("StatelessRandomUniformInt", ["shape", "minval", "maxval"], []),
    "Multinomial": ("StatelessMultinomial", ["logits", "num_samples"], ["output_dtype"]),
}


def make_repeatable(ops: Iterable[tf.Operation], context: Context) -> None:
    """A stateful random op would start again in each session, and alike on every worker."""
    draws = 0
    for op in ops:
        if op.type in _STATELESS:
            name, inputs, attributes = _STATELESS[op.type]
            arguments = dict(zip(inputs, op.inputs, strict=True))
            arguments |= {attribute: op.get_attr(attribute) for attribute in attributes}
            with on_host():
                seed, draws = context.seed(f"trainer/draw {draws}"), draws + 1
            with tf.device(op.device):
                replacement = getattr(tf.raw_ops, name)(seed=seed, **arguments)
        elif op.type == "AddN" and len(op.inputs) > 2 and op.outputs[0].dtype.is_floating:
            with tf.device(op.device):
                replacement = ordered_sum(op.inputs)
        else:
            continue
        replacement.set_shape(op.outputs[0].shape)
        tf_private.redirect(op.outputs[0], replacement)
