"""Runs an export's signatures on made-up rows, to find out how they behave in a model server.

The weights are all zeros that take no memory, because no task may hold a whole table.
"""

import contextlib
import math
import mmap
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo

from trainer.base.graphs import Session
from trainer.checkpoints.bundle import SLICE_BYTES
from trainer.serving.warmup import Request

v1 = tf.compat.v1
# A count that an output's first axis is unlikely to have by chance.
_ROWS = 13
_TIMEOUT_MS = 30_000


class DryRun:
    """Runs signatures on copies of one `row`, which has a value for each placeholder by name.

    `reads` are the values of the variables that the model only reads, with their shapes.
    `variables` are the others.
    """

    def __init__(
        self,
        session: Session,
        reads: Mapping[tf.Tensor, Sequence[int]],
        variables: Collection[tf.Variable],
        row: Mapping[str, np.ndarray],
    ) -> None:
        self._session, self._row = session, row
        self._weights = {read.name: _zeros(shape, read.dtype) for read, shape in reads.items()}
        small = (each for each in variables if _size(each.shape, each.dtype) <= SLICE_BYTES)
        initializers = [each.initializer for each in small]
        # Whatever needs what is left uninitialized then fails, and so gets no warm-up.
        with contextlib.suppress(tf.errors.OpError):
            session.run([initializers, v1.get_collection(v1.GraphKeys.TABLE_INITIALIZERS)])

    def unbatched(self, signature: SignatureDef) -> set[str]:
        """The outputs that do not have one entry for each row, as far as anything shows."""
        fixed = {name for name, info in signature.outputs.items() if has_fixed_length(info)}
        others = signature.outputs.keys() - fixed
        return fixed | (self._misshapen(signature, others, _ROWS) or set())

    def warmup_request(self, signature: SignatureDef) -> Request | None:
        """A request of one row, if even a server that batches would answer it."""
        if not (signature.inputs and signature.outputs) or self.unbatched(signature):
            return None
        misshapen = self._misshapen(signature, signature.outputs, 1)
        return self._request(signature, 1) if misshapen == set() else None

    def _request(self, signature: SignatureDef, rows: int) -> Request:
        return {
            name: np.repeat(self._row[info.name][None], rows, 0)
            for name, info in sorted(signature.inputs.items())
        }

    def _misshapen(
        self, signature: SignatureDef, outputs: Collection[str], rows: int
    ) -> set[str] | None:
        """The outputs whose length is not `rows`, or None if the model refuses made-up values."""
        request = self._request(signature, rows)
        feed = {signature.inputs[name].name: value for name, value in request.items()}
        fetches = {name: signature.outputs[name].name for name in outputs}
        options = v1.RunOptions(timeout_in_ms=_TIMEOUT_MS)
        try:
            values = self._session.run(fetches, {**self._weights, **feed}, options)
        except tf.errors.OpError:
            return None
        return {name for name, value in values.items() if np.shape(value)[:1] != (rows,)}


def has_fixed_length(output: TensorInfo) -> bool:
    """Whether the graph alone shows that an output does not grow with the batch."""
    shape = output.tensor_shape
    return shape.dim[0].size >= 0 if shape.dim else not shape.unknown_rank


def _zeros(shape: Sequence[int], dtype: tf.DType) -> np.ndarray:
    """Zeros that take no memory: pages never written all share one."""
    if dtype == tf.string:
        return np.full(shape, b"", object)
    pages = mmap.mmap(-1, max(_size(shape, dtype), 1), mmap.MAP_PRIVATE, mmap.PROT_READ)
    return np.ndarray(shape, dtype.as_numpy_dtype, pages)


def _size(shape: Sequence[int], dtype: tf.DType) -> int:
    return int(math.prod(shape) * dtype.size)
