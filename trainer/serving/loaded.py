"""An export in a session of its own, which needs neither the model's code nor its config."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo

from trainer import storage
from trainer.base import memory, tf_private
from trainer.base.graph_search import upstream
from trainer.base.graphs import ConfigProto
from trainer.errors import ConfigError, DataError, TrainerError
from trainer.run.exports import ExportNote, version_of
from trainer.schema import Schema
from trainer.serving import input_names, versions
from trainer.serving.weights import Patch, Weights
from trainer.storage import links, staging

v1 = tf.compat.v1
_TAGS = [tf.saved_model.SERVING]


class LoadedExport:
    """A loaded export. One that updates may follow has `weights`.

    `features` has the feature of each input that the export had to rename. `step` is None if the
    export does not say.
    """

    def __init__(self, folder: str, config: ConfigProto) -> None:
        self.session = v1.Session(graph=tf.Graph(), config=config)
        self.weights: Weights | None = None
        self._calls: dict[tuple[str, ...], Callable[..., list[np.ndarray]]] = {}
        self._preparing = threading.Lock()
        try:
            self.take_name(folder, ExportNote.read(folder))
            if not self.note and ExportNote.is_in(folder):
                raise ValueError
            saved = storage.read_json(os.path.join(folder, versions.SCHEMA_FILE))
            self.schema = Schema.from_json(saved)
            self.features = {new: name for name, new in input_names.read(folder).items()}
            with self.session.graph.as_default():
                self.signatures: Mapping[str, SignatureDef] = self._load(folder).signature_def
        except (TrainerError, MemoryError):
            raise
        except Exception as error:  # Whatever the damage, TensorFlow's loader may raise anything.
            raise ConfigError(
                f"The export {folder} is damaged ({type(error).__name__}). Run `export` again."
            ) from None
        memory.trim()

    def take_name(self, folder: str, note: ExportNote | None) -> None:
        """Stands for this export from now on. It must have just these weights."""
        self.folder, self.version, self.note = folder, version_of(folder), note
        self.step = note.step if note else None

    @property
    def calls(self) -> list[tuple[str, ...]]:
        """Each signature that is ready to run, and then the names of its outputs."""
        return list(self._calls)

    def prepare(self, signature: str, *outputs: str) -> Callable[..., list[np.ndarray]]:
        """Has TensorFlow optimise the graph for a call, unless it has. That takes a while."""
        key, definition = (signature, *outputs), self.signatures[signature]
        if key not in self._calls:
            with self._preparing:
                tensor = self.session.graph.get_tensor_by_name
                feeds = [tensor(definition.inputs[name].name) for name in sorted(definition.inputs)]
                fetches = [tensor(definition.outputs[name].name) for name in outputs]
                if key not in self._calls:
                    self._calls[key] = tf_private.make_callable(self.session, fetches, feeds)
        return self._calls[key]

    def run(
        self, signature: str, inputs: Mapping[str, np.ndarray], outputs: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """Runs a signature on `inputs` that have its types, and that `check_shape` has passed."""
        try:
            values = self.prepare(signature, *outputs)(*(inputs[name] for name in sorted(inputs)))
        except tf.errors.InvalidArgumentError as error:
            raise refusal(error) from None
        return dict(zip(outputs, map(np.asarray, values), strict=True))

    def apply(self, patch: Patch, step: int) -> None:
        """Moves on to a later step. No signature may run meanwhile."""
        assert self.weights
        self.weights.apply(patch)
        self._assign_all()
        self.step = step

    def _load(self, folder: str) -> tf.compat.v1.MetaGraphDef:
        if storage.is_on_s3(folder):
            # The graph may read its assets at any time.
            url, folder = folder, staging.new_folder()
            weakref.finalize(self, staging.discard, folder)
            staging.download_tree(url, folder)
        if not (self.note and self.note.graph):
            return v1.saved_model.load(self.session, _TAGS, links.plain(folder))
        graph, initialize = tf_private.load_graph(self.session, _TAGS, links.plain(folder))
        # The saver's own ops assign the variables, from arrays in place of its files.
        restore = self.session.graph.get_operation_by_name(graph.saver_def.restore_op_name)
        feeds: dict[str, tf.Tensor] = {}
        for op in (op for op in upstream([restore]) if op.type == "RestoreV2"):
            names = map(bytes.decode, tf.get_static_value(op.inputs[1]))
            feeds.update(zip(names, op.outputs, strict=True))
        self._names = list(feeds)
        self._assign = tf_private.make_callable(self.session, [restore], list(feeds.values()))
        self.weights = Weights(folder, self._names)
        self._assign_all()
        initialize()
        return graph

    def _assign_all(self) -> None:
        assert self.weights
        self._assign(*map(self.weights.arrays.__getitem__, self._names))


def shape_of(info: TensorInfo) -> tuple[int, ...]:
    """An input's shape, with -1 for any size."""
    return tuple(axis.size for axis in info.tensor_shape.dim)


def fits(found: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    pairs = zip(found, wanted, strict=False)
    return len(found) == len(wanted) and all(size in (-1, own) for own, size in pairs)


def check_shape(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if not fits(found, wanted):
        raise DataError(
            f"The input {name!r} has the shape {list(found)}. Give {list(wanted)}, where the first "
            "axis is the rows and -1 is any size."
        )


def refusal(error: tf.errors.InvalidArgumentError) -> DataError:
    cause = error.message.rpartition("\nNode: ")[2].split("\n\t")[0].split("\n", 1)[-1]
    return DataError(
        f"The model refuses the input: {cause.strip()} Give rows like those that it was trained on."
    )
