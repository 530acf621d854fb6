"""Keeps queued batches on the devices that will compute on them, since a FIFOQueue cannot."""

import uuid
from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf

from trainer.base.graphs import Session, host_of
from trainer.pipeline.batch_queue import Element

# A staging area belongs to the device, and outlives the session that filled it.
_filled: set[tuple[str, str]] = set()


class Staging:
    """It holds floats and pixels. Ids and text are looked up on the host, so they stay there."""

    def __init__(self, towers: Sequence[str], specs: Mapping[str, tf.TensorSpec]) -> None:
        is_needed = any(tower != host_of(tower) for tower in towers)
        self._specs = {
            name: spec
            for name, spec in specs.items()
            if is_needed and (spec.dtype.is_floating or spec.dtype == tf.uint8)
        }
        self._towers = towers if self._specs else ()
        # New for each graph, so that a feeder that was given up on cannot add to it.
        self._name = f"staging_{uuid.uuid4().hex}"
        self._earlier = {area for area in _filled if area[0] in self._towers}
        self._clear = []
        for tower, name in self._earlier:
            with tf.device(tower):
                self._clear.append(tf.raw_ops.StageClear(dtypes=[], shared_name=name))

    def clear_earlier(self, session: Session) -> None:
        _filled.update((tower, self._name) for tower in self._towers)
        if self._clear:
            session.run(self._clear)
            _filled.difference_update(self._earlier)
            self._clear = []

    def put(self, parts: Iterable[Element]) -> list[tf.Operation]:
        ops = []
        for tower, part in zip(self._towers, parts, strict=False):
            with tf.device(tower):
                values = [part[name] for name in self._specs]
                ops.append(tf.raw_ops.Stage(values=values, shared_name=self._name))
        return ops

    def take(self, tower: int) -> Element:
        if not self._specs:
            return {}
        with tf.device(self._towers[tower]):
            dtypes = [spec.dtype for spec in self._specs.values()]
            values = tf.raw_ops.Unstage(dtypes=dtypes, shared_name=self._name)
        for value, spec in zip(values, self._specs.values(), strict=True):
            value.set_shape(spec.shape)
        return dict(zip(self._specs, values, strict=True))
