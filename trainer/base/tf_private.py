"""Every use of TensorFlow's private parts. Check these when its version bound is raised."""

import copy
import importlib.util
import sys
import uuid
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.client import timeline
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import function_def_to_graph, op_def_registry
from tensorflow.python.ops import handle_data_util, script_ops
from tensorflow.python.saved_model import loader_impl
from tensorflow.python.training import checkpoint_utils
from tensorflow.python.util.lazy_loader import LazyLoader

# What `tf.is_tensor` looks for.
TensorLike: type = tf.__internal__.types.Tensor
# A variable that has this as its shared name is a new one each time that its handle's op runs.
ANONYMOUS_NAME = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"


def enable_v1_layers() -> None:
    """Gives `v1.layers` tf_keras, if it is there. TF_USE_LEGACY_KERAS changes tf.keras too."""
    if importlib.util.find_spec("tf_keras"):
        package = "tf_keras.api._v1.keras.__internal__.legacy"
        # `import tensorflow.compat.v1` makes a second module, and a program may hold either.
        for root in ("tensorflow._api.v2.compat.v1", "tensorflow.compat.v1"):
            for parent, name in ((root, "layers"), (f"{root}.nn", "rnn_cell")):
                if parent in sys.modules:
                    setattr(sys.modules[parent], name, LazyLoader(name, {}, f"{package}.{name}"))


def on_init_from_checkpoint(action: Callable[[], None]) -> None:
    """Has `v1.train.init_from_checkpoint` call this first. It finds only TensorFlow's variables."""
    original = checkpoint_utils._init_from_checkpoint

    def intercepted(*arguments: object) -> None:
        action()
        original(*arguments)

    checkpoint_utils._init_from_checkpoint = intercepted


def make_callable(
    session: tf.compat.v1.Session,
    fetches: Sequence[tf.Tensor | tf.Operation],
    feeds: Sequence[tf.Tensor],
) -> Callable[..., list[np.ndarray]]:
    """Prepares a run now. The public `make_callable` leaves that to the first call with feeds."""
    names = [fetch.name for fetch in fetches if isinstance(fetch, tf.Tensor)]
    # A session with a server fails on a tensor that is named twice.
    places = {name: place for place, name in enumerate(dict.fromkeys(names))}
    options = config_pb2.CallableOptions(
        feed=[feed.name for feed in feeds],
        fetch=list(places),
        target=[fetch.name for fetch in fetches if isinstance(fetch, tf.Operation)],
    )
    made: Callable[..., list[np.ndarray]] = session._make_callable_from_options(options)

    def call(*values: np.ndarray) -> list[np.ndarray]:
        found = made(*values)
        return [found[places[name]] for name in names]

    return made if len(places) == len(names) else call


def connect(session: tf.compat.v1.Session) -> None:
    """Has a session reach its tasks now. It would leave that to its first run."""
    session._extend_graph()


def config_of(session: tf.compat.v1.Session) -> tf.compat.v1.ConfigProto:
    return copy.deepcopy(session._config)


def function_of_every_task(
    name: str, function: Callable[[np.ndarray], bytes]
) -> Callable[[tf.Tensor], tf.Tensor]:
    """Returns what adds an op that calls a function of one text, in the task where it is placed.

    Every task must have called this. `tf.numpy_function` makes up a name that only its own knows.
    """
    script_ops._py_funcs._funcs[name] = function
    return lambda text: tf.raw_ops.PyFunc(input=[text], token=name, Tout=[tf.string])[0]


def load_graph(
    session: tf.compat.v1.Session, tags: Sequence[str], export: str
) -> tuple[tf.compat.v1.MetaGraphDef, Callable[[], None]]:
    """Loads a SavedModel but for its variables. Also returns what then fills its lookup tables."""
    loader = loader_impl.SavedModelLoader(export)
    loader.load_graph(session.graph, tags)
    return loader.get_meta_graph_def_from_tags(tags), lambda: loader.run_init_ops(session, tags)


def set_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def remove_control_inputs(op: tf.Operation) -> None:
    op._remove_all_control_inputs()


def redirect(old: tf.Tensor, new: tf.Tensor) -> None:
    """Makes every op that reads `old` read `new`."""
    for op in old.consumers():
        for index, tensor in enumerate(op.inputs):
            if tensor is old:
                set_input(op, index, new)


def redirect_control(old: tf.Operation, new: tf.Operation) -> None:
    """Makes every op that waits for `old` wait for `new`."""
    for op in old._control_outputs:
        awaited = [new if each is old else each for each in op.control_inputs]
        op._remove_all_control_inputs()
        op._add_control_inputs(awaited)


def functions_of(op: tf.Operation) -> dict[str, list[str]]:
    """The names of the functions that an op calls, by attribute."""
    found = {}
    for attribute in op.op_def.attr:
        if attribute.type in ("func", "list(func)"):
            value = op.node_def.attr[attribute.name]
            found[attribute.name] = [each.name for each in value.list.func or [value.func]]
    return found


def open_function(graph: tf.Graph, name: str) -> tf.Graph:
    """A new graph with the ops of a function that `graph` calls, and its inputs and outputs."""
    definition = _definition(graph, name)
    with graph.as_default():
        function = function_def_to_graph.function_def_to_graph(definition)
    function.attributes = dict(definition.attr)
    return function


def called(graph: tf.Graph, nodes: Iterable[tf.compat.v1.NodeDef]) -> list[FunctionDef]:
    """The functions that some of a graph's nodes call, and those that these call."""
    found: dict[str, FunctionDef] = {}
    pending = list(nodes)
    while pending:
        node = pending.pop()
        names = [] if op_def_registry.get(node.op) else [node.op]
        names += [
            each.name for value in node.attr.values() for each in (value.func, *value.list.func)
        ]
        for name in filter(None, names):
            if name not in found:
                found[name] = _definition(graph, name)
                pending += found[name].node_def
    return list(found.values())


def _definition(graph: tf.Graph, name: str) -> FunctionDef:
    while not graph._is_function(name):
        graph = graph.outer_graph
    return graph._get_function(name).cached_definition


def spec_of(handle: tf.Tensor) -> tf.TensorSpec:
    """The shape and type of the variable that has this handle."""
    (held, *_) = handle_data_util.get_resource_handle_data(handle).shape_and_type
    return tf.TensorSpec(held.shape, held.dtype)


def add_function(function: tf.Graph, without: Sequence[tf.Operation]) -> str:
    """Adds what `open_function` gave, with some ops left out. Returns its new name."""
    attributes = {k: v for k, v in function.attributes.items() if k != "_input_shapes"}
    whole = atomic_function.from_func_graph(f"whole_{uuid.uuid4().hex}", function, attributes)
    definition, names = whole.definition, {op.name for op in without}
    definition.signature.name = f"rewritten_{uuid.uuid4().hex}"
    for node in [node for node in definition.node_def if node.name in names]:
        definition.node_def.remove(node)
    added = atomic_function.from_function_def(definition, whole.function_type)
    for each in (*function._functions.values(), added):
        function.outer_graph._add_function_recursive(each)
    return str(definition.signature.name)


def has_own_gradient(op: tf.Operation) -> bool:
    """Whether an op was made under `gradient_override_map`."""
    return "_gradient_op_type" in op.node_def.attr


def creation_order(op: tf.Operation) -> int:
    return int(op._id)


def input_names(op_type: str) -> list[str]:
    """The names of an op's inputs. There are none for a type that is a function's name."""
    definition = op_def_registry.get(op_type)
    return [given.name for given in definition.input_arg] if definition else []


def has_attribute(op_type: str, name: str) -> bool:
    definition = op_def_registry.get(op_type)
    return bool(definition) and any(attribute.name == name for attribute in definition.attr)


def bytes_in(dataset: tf.data.Dataset) -> int:
    """The size of the arrays that a dataset was made from, not counting the text of strings."""
    own = [each for each in getattr(dataset, "_tensors", ()) if each.dtype.is_numeric]
    size = sum(each.shape.num_elements() * each.dtype.size for each in own)
    return int(size + sum(map(bytes_in, dataset._inputs())))


def default_value(table: tf.lookup.StaticHashTable) -> np.ndarray:
    return np.asarray(table._default_value)


def chrome_trace(run_metadata: tf.compat.v1.RunMetadata) -> str:
    return str(timeline.Timeline(run_metadata.step_stats).generate_chrome_trace_format())
