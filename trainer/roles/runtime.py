"""How a task reaches TensorFlow."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Sequence

import tensorflow as tf

from trainer.base.graphs import ConfigProto
from trainer.coordination.generation import Generation
from trainer.roles.extension import Extension
from trainer.run.layout import Layout
from trainer.updates.modes import Mode
from trainer.updates.placement import Placement


@dataclasses.dataclass(frozen=True)
class Runtime:
    """A task's sessions and devices. `device` is its CPU, and it computes on the `towers`."""

    mode: Mode
    config: ConfigProto
    target: str
    device: str
    towers: Sequence[str]
    extension: Extension | None = None

    @contextlib.contextmanager
    def graph(self, seed: int) -> Iterator[tf.Graph]:
        """Makes a new graph the default, with its ops on this task."""
        graph = tf.Graph()
        graph.seed = seed
        with graph.as_default(), tf.device(self.device):
            yield graph

    def kept_steps(self) -> Collection[int]:
        return self.extension.kept_steps() if self.extension else ()

    def place(self, layout: Layout, generation: Generation, reservable: int) -> Placement:
        return self.mode.place(layout, generation, self.towers[0], reservable)
