"""How a task reaches TensorFlow."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import tensorflow as tf

from trainer.base.graphs import ConfigProto
from trainer.updates.modes import Mode


@dataclasses.dataclass(frozen=True)
class Runtime:
    """`device` is the task's CPU, and `towers` are the devices that it computes on."""

    mode: Mode
    config: ConfigProto
    target: str
    device: str
    towers: Sequence[str]

    @contextlib.contextmanager
    def graph(self, seed: int) -> Iterator[tf.Graph]:
        graph = tf.Graph()
        graph.seed = seed
        with graph.as_default(), tf.device(self.device):
            yield graph
