"""Turns the values in a request into the array that one input of a signature takes."""

import base64
import binascii
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.meta_graph_pb2 import TensorInfo

from trainer.errors import DataError
from trainer.schema import Feature, Schema
from trainer.server import limits
from trainer.serving.loaded import check_shape, fits, shape_of
from trainer.serving.predict import objects
from trainer.sources.chunks import Ragged, converted

_NONE = type(None)
# A table's lists are padded to a power of two, so that most requests can share a batch.
_LEAST_LIST_WIDTH = 8


class Input:
    """One input of a signature. `name` is the signature's for it, and `feature` the run's."""

    def __init__(self, name: str, feature: str, info: TensorInfo, schema: Schema) -> None:
        self.name, self.feature = name, feature
        self._shape = shape_of(info)
        self._type = Feature(dtype=tf.as_dtype(info.dtype).name)
        self._table, self._column = schema.table, schema.input_columns.get(feature)
        self._is_text = self._type.dtype == "string"
        self._is_list = bool(self._column and self._column.type == "list")
        # So clients that know nothing of a column that the run has added are still answered.
        self.is_optional = bool(self._column and self._column.is_optional)
        self._plain: set[type] = {int, float, bool}
        if self._column:
            self._plain = {int} if self._column.type == "id" else {int, float, _NONE}

    def from_json(self, rows: Sequence[object]) -> np.ndarray:
        """Takes each row's value. A table's cell may also be anything that `predict` takes."""
        try:
            values = self._as_given(rows)
            if values is None and self._column and self._table:
                cells = objects.raw(rows, self._column, self._table)
                values = self._padded(cells) if isinstance(cells, Ragged) else cells
        except (ValueError, TypeError, OverflowError, RecursionError, binascii.Error) as error:
            raise DataError(
                f"The input {self.name!r} cannot be used: {str(error)[:300]}."
            ) from None
        if values is None:
            found = np.array(rows, object)
            if any(isinstance(cell, list) for cell in found.flat) and found.ndim < len(self._shape):
                raise DataError(f"The rows of {self.name!r} differ in length. Give them one shape.")
            check_shape(self.name, found.shape, self._shape)
            raise DataError(f"The input {self.name!r} takes only values of {self._type.dtype}.")
        return values

    def from_proto(self, proto: TensorProto) -> np.ndarray:
        shape = tuple(axis.size for axis in proto.tensor_shape.dim)
        check_shape(self.name, shape, self._shape)
        limits.check_count("rows", shape[0], limits.MOST_ROWS)
        limits.check_count(f"values of {self.name!r}", math.prod(shape), limits.MOST_VALUES)
        if self._is_text != (proto.dtype == tf.string):
            given = "numbers" if self._is_text else "text"
            raise DataError(f"The input {self.name!r} has {given}. Give {self._type.dtype}.")
        try:
            if min(shape) < 0:
                raise ValueError
            if self._is_text:
                return np.array(list(proto.string_val), object).reshape(shape)
            return converted(tf.make_ndarray(proto), self._type, f"The input {self.name!r}")
        except (TypeError, ValueError):
            raise DataError(
                f"The input {self.name!r} must be a tensor of {self._type.dtype}, with a value for "
                "each of its entries."
            ) from None

    def _as_given(self, rows: Sequence[object]) -> np.ndarray | None:
        """The array, if the values already have the input's shape and type."""
        if self._is_list:
            lists = [row for row in rows if isinstance(row, list)]
            words = _texts([word for row in lists for word in row])
            if words is None or len(lists) < len(rows):
                return None
            return self._padded(Ragged(words, np.array([len(row) for row in lists])))
        cells = np.array(rows, object)
        if not fits(cells.shape, self._shape):
            return None
        if self._is_text:
            words = _texts(cells.ravel().tolist())
            return None if words is None else words.reshape(cells.shape)
        if not self._plain.issuperset(map(type, cells.flat)):
            return None
        with np.errstate(over="ignore"):
            numbers = converted(cells, self._type, f"The input {self.name!r}")
        is_date = self._column and self._column.type == "date"
        return None if is_date and (np.abs(numbers) > objects.LATEST_DAY).any() else numbers

    def _padded(self, lists: Ragged) -> np.ndarray:
        longest = int(lists.lengths.max())
        width = max(1 << (longest - 1).bit_length(), _LEAST_LIST_WIDTH)
        count = len(lists.lengths) * width
        limits.check_count(f"padded values of {self.name!r}", count, limits.MOST_VALUES)
        padded = np.full((len(lists.lengths), width), b"", object)
        padded[:, :longest] = lists.padded(b"")
        return padded


def is_base64(value: object) -> bool:
    return isinstance(value, dict) and value.keys() == {"b64"}


def as_bytes(value: object) -> bytes | None:
    """The bytes that a JSON value stands for, if it is text, a whole number or base64."""
    if isinstance(value, bytes):
        return value
    if type(value) in (str, int):
        return str(value).encode()
    if isinstance(value, dict) and is_base64(value):
        return base64.b64decode(value["b64"], validate=True)
    return None


def _texts(values: Sequence[object]) -> np.ndarray | None:
    words = list(map(as_bytes, values))
    return None if None in words else np.array(words, object)
