"""Small pieces of graph that save, restore and guard the variables, with no wait for Grappler.

For each distinct set of fetches, TensorFlow copies and optimizes a session's whole graph anew.
That takes seconds once the graph holds a model. So these ops are built first, and made ready to
run while the graph is still too small for Grappler. The model is added afterwards.

Each ps adds both calls and ops, so even that would take time in the square of their number. But
the sessions of a server share their variables. There, the calls that use the same tasks get a side
session that has only their own ops. In one process, no other session could reach the variables.
"""

import copy
import functools
from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from trainer.base import tf_private
from trainer.base.graph_search import upstream
from trainer.base.graphs import ConfigProto, Node, Session, host_of, without_grappler
from trainer.base.threads import meanwhile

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

    @property
    def nodes(self) -> list[Node]:
        return [*self._fetches, *self._feeds]

    def prepare(self, session: Session) -> None:
        """Binds it to any session whose graph has its ops, under the same names."""
        self._run = tf_private.make_callable(session, self._fetches, self._feeds)


class _MainSession(Session):
    """A session that any thread may close, which also closes its side sessions."""

    def __init__(self, target: str, config: ConfigProto, sides: Sequence[Session]) -> None:
        self._sides = sides
        self._is_closing = False
        super().__init__(target, config=config)

    def run(self, *arguments: object, **keywords: object) -> object:
        """Raises CancelledError whether it was closed during the run or just before."""
        try:
            return super().run(*arguments, **keywords)
        except (RuntimeError, tf.errors.OpError) as error:
            if self._is_closing:
                raise tf.errors.CancelledError(None, None, "The session was closed") from error
            raise

    def close(self) -> None:
        self._is_closing = True
        # All at once, since one that waits for a lost task must not keep the others running.
        with meanwhile(*(side.close for side in self._sides)):
            super().close()

    def __del__(self) -> None:
        # No thread can start while Python exits. A side session closes once it is dropped, too.
        self._sides = ()
        super().__del__()


def open_session(
    target: str, config: ConfigProto, on_open: Callable[[Session], None] | None = None
) -> Session:
    """Opens a session on the default graph, and prepares every Call that the graph has so far.

    Preparing waits for the tasks that hold the variables. So `on_open` gets the session first,
    and another thread may close it to end that wait.
    """
    graph = v1.get_default_graph()
    calls = graph.get_collection(_UNPREPARED)
    graph.clear_collection(_UNPREPARED)
    groups = _by_tasks(calls) if target else []
    sides = [_side_session(target, config, group) for group in groups]
    config = copy.deepcopy(config)
    config.graph_options.rewrite_options.min_graph_nodes = _EXPANSION * _count_nodes(graph)
    session = _MainSession(target, config, sides)
    if on_open:
        on_open(session)
    aside = {call for group in groups for call in group}
    pairs = zip(sides, groups, strict=True)
    with meanwhile(*(functools.partial(_prepare, *pair) for pair in pairs)):
        _prepare(session, [call for call in calls if call not in aside])
    return session


def finish_graph(session: Session) -> None:
    """Finalizes a session's graph, and fills any lookup tables that the model has made."""
    initializers = session.graph.get_collection(v1.GraphKeys.TABLE_INITIALIZERS)
    session.graph.finalize()
    if initializers:
        session.run(initializers)


def _by_tasks(calls: Sequence[Call]) -> list[list[Call]]:
    """Groups calls by the tasks that they run on, and leaves out any that use a GPU.

    Whether a variable stays on a GPU depends on all the ops that a session has for it. So two
    sessions might put it in two places.
    """
    groups: dict[frozenset[str], list[Call]] = {}
    for call in calls:
        devices = frozenset(op.device for op in upstream(call.nodes) if op.device)
        if all(device == host_of(device) for device in devices):
            groups.setdefault(devices, []).append(call)
    return list(groups.values())


def _side_session(target: str, config: ConfigProto, calls: Sequence[Call]) -> Session:
    """A session on a copy of these calls' ops, which Grappler leaves alone."""
    graph = v1.get_default_graph()
    ops = upstream(node for call in calls for node in call.nodes)
    nodes = [op.node_def for op in sorted(ops, key=tf_private.creation_order)]
    definition = v1.GraphDef(node=nodes, versions=graph.graph_def_versions)
    definition.library.function.extend(tf_private.called(graph, nodes))
    with tf.Graph().as_default():
        tf.graph_util.import_graph_def(definition, name="")
        return v1.Session(target, config=without_grappler(config))


def _prepare(session: Session, calls: Sequence[Call]) -> None:
    tf_private.connect(session)
    for call in calls:
        call.prepare(session)


def _count_nodes(graph: tf.Graph) -> int:
    definition = graph.as_graph_def()
    functions = definition.library.function
    return len(definition.node) + sum(len(function.node_def) for function in functions)
