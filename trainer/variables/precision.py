"""Rewrites a model's matrix products and convolutions to run in a narrower type."""

from collections.abc import Iterable

import tensorflow as tf

from trainer.base import tf_private

_PRODUCTS = {"MatMul", "BatchMatMulV2", "Einsum", "Conv2D", "Conv3D", "DepthwiseConv2dNative"}
_PRODUCTS |= {"Conv2DBackpropInput"}


def narrow_products(ops: Iterable[tf.Operation], dtype: tf.DType) -> None:
    """Their inputs and results stay float32, so no other op changes. Gradients follow suit."""
    graph = tf.compat.v1.get_default_graph()
    for op in ops:
        if op.type in _PRODUCTS and op.outputs[0].dtype == tf.float32:
            attributes = dict(op.node_def.attr)
            attributes["T"] = tf.compat.v1.AttrValue(type=dtype.as_datatype_enum)
            with tf.device(op.device):
                inputs = [tf.cast(t, dtype) if t.dtype == tf.float32 else t for t in op.inputs]
                narrow = graph.create_op(op.type, inputs, [dtype], attrs=attributes)
                tf_private.redirect(op.outputs[0], tf.cast(narrow.outputs[0], tf.float32))
