"""Small pieces of graph that a session runs with no wait for Grappler.

TensorFlow optimizes a session's whole graph anew for each distinct set of fetches, which takes
seconds once the graph holds a model. Saving and restoring cannot have a session of their own,
because in one process no other session can reach the variables. So their ops are built first, and
made ready to run while the graph is still too small for Grappler. The model is added afterwards.
"""

import copy
from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from trainer.base import tf_private
from trainer.base.graphs import ConfigProto, Node, Session

v1 = tf.compat.v1
_UNPREPARED = "trainer/unprepared_calls"
# Grappler counts a graph's nodes after TensorFlow has expanded each cond into several.
_EXPANSION = 2


class Call:
    """Runs some ops as a function of their `feeds`, once `open_session` has been called."""

    _run: Callable[..., list[np.ndarray]]

    def __init__(self, fetches: Sequence[Node], feeds: Sequence[tf.Tensor] = ()) -> None:
        self._fetches = fetches
        self._feeds = feeds
        v1.add_to_collection(_UNPREPARED, self)

    def __call__(self, *values: npt.ArrayLike) -> list[np.ndarray]:
        """Takes a value for each feed, and returns those of the tensors among the fetches."""
        pairs = zip(self._feeds, values, strict=True)
        return self._run(*(np.asarray(value, feed.dtype.as_numpy_dtype) for feed, value in pairs))

    def prepare(self, session: Session) -> None:
        self._run = tf_private.make_callable(session, self._fetches, self._feeds)


def open_session(
    target: str, config: ConfigProto, on_open: Callable[[Session], None] | None = None
) -> Session:
    """Opens a session on the default graph, and prepares every Call that the graph has so far.

    Preparing waits for the tasks that hold the variables. So `on_open` gets the session first,
    and another thread may close it to end that wait.
    """
    graph = v1.get_default_graph()
    config = copy.deepcopy(config)
    config.graph_options.rewrite_options.min_graph_nodes = _EXPANSION * _count_nodes(graph)
    session = v1.Session(target, graph, config)
    if on_open:
        on_open(session)
    for call in graph.get_collection(_UNPREPARED):
        call.prepare(session)
    graph.clear_collection(_UNPREPARED)
    return session


def finish_graph(session: Session) -> None:
    """Finalizes a session's graph, and fills any lookup tables that the model has made."""
    initializers = session.graph.get_collection(v1.GraphKeys.TABLE_INITIALIZERS)
    session.graph.finalize()
    if initializers:
        session.run(initializers)


def _count_nodes(graph: tf.Graph) -> int:
    definition = graph.as_graph_def()
    functions = definition.library.function
    return len(definition.node) + sum(len(function.node_def) for function in functions)
