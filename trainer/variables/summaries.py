"""Collects the summaries that a model makes with either of TensorFlow's APIs."""

import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

v1 = tf.compat.v1


@contextlib.contextmanager
def recording(step: tf.Tensor) -> Iterator[None]:
    """`tf.summary` builds no op without a writer. This one is never created, and writes nothing."""
    with tf.summary.create_file_writer("unused").as_default(step), tf.summary.record_if(True):
        yield


def collect(ops: Sequence[tf.Operation]) -> list[tf.Tensor]:
    """A serialized Summary for each that was made along with these ops."""
    graph = v1.get_default_graph()
    found = [s for s in v1.get_collection(v1.GraphKeys.SUMMARIES) if s.graph is graph]
    for op in ops:
        if op.type == "WriteSummary":
            _, _, tensor, tag, metadata = op.inputs
            with tf.device(op.device):
                found.append(
                    tf.raw_ops.TensorSummaryV2(
                        tag=tag, tensor=tensor, serialized_summary_metadata=metadata
                    )
                )
        elif op.type == "WriteRawProtoSummary":
            found.append(op.inputs[2])
    return found


def count_nested(graph: tf.Graph) -> int:
    """The summaries inside a cond, a loop or a function, from where no tensor can be fetched."""
    nodes = (n for function in graph.as_graph_def().library.function for n in function.node_def)
    return sum(node.op.endswith(("Summary", "SummaryV2")) for node in nodes)
