"""Writes a checkpoint's model as a SavedModel, in the layout that TensorFlow Serving watches."""

import contextlib
import itertools
import os
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence

import tensorflow as tf

from trainer.base import links, storage
from trainer.base.graphs import ConfigProto, scratch_variable
from trainer.checkpoints import bundle, keyed
from trainer.checkpoints.checkpoint import Checkpoint
from trainer.errors import ConfigError
from trainer.model import Context, ModelLike
from trainer.schema import Schema
from trainer.serving.keyed import exported_table, index_entries
from trainer.serving.signatures import build_signatures
from trainer.variables.building import Request, unknown_variable
from trainer.variables.keyed.access import KeyedTable

v1 = tf.compat.v1

_DRAFT_PREFIX = ".draft-"
_ABANDONED_SECS = 3600


def export_model(
    *,
    model: ModelLike,
    schema: Schema,
    seed: int,
    checkpoint: Checkpoint,
    config: ConfigProto,
    root: str,
) -> str:
    """Exports a checkpoint that fits the model into a new folder in `root`, which it returns."""
    variables: dict[str, tf.Variable] = {}

    def variable(name: str, saved: bundle.TensorInfo, trainable: bool) -> tf.Variable:
        if name not in variables:
            with tf.init_scope(), v1.get_default_graph().name_scope(None):
                variables[name] = scratch_variable(
                    saved.shape, saved.dtype, name, trainable=trainable
                )
            # The model's own view of it is listed there.
            listed = v1.get_collection_ref(v1.GraphKeys.TRAINABLE_VARIABLES)
            listed[:] = [each for each in listed if each is not variables[name]]
        return variables[name]

    def supply(request: Request) -> tf.Tensor | tf.Variable | KeyedTable:
        name = request.name
        if name not in checkpoint.tensors:
            raise unknown_variable(name)
        value = variable(name, checkpoint.tensors[name], request.trainable)
        if request.keying:
            index = variable(name + keyed.INDEX, checkpoint.tensors[name + keyed.KEYS], False)
            return exported_table(tf.convert_to_tensor(index), tf.convert_to_tensor(value))
        return tf.convert_to_tensor(value) if request.trainable else value

    def write() -> str:
        variables.clear()
        with tf.Graph().as_default():
            step = tf.constant(checkpoint.position.step, tf.int64)
            context = Context(training=False, step=step, schema=schema, run_seed=seed)
            signatures = build_signatures(model, context, supply)
            for each in variables.values():
                keys = [v1.GraphKeys.TRAINABLE_VARIABLES] * each.trainable
                v1.add_to_collections([v1.GraphKeys.GLOBAL_VARIABLES, *keys], each)
            with _new_version(root) as (draft, version):
                builder = v1.saved_model.Builder(
                    os.path.join(links.plain(root), os.path.basename(draft))
                )
                builder.add_meta_graph_and_variables(
                    None,
                    [tf.saved_model.SERVING],
                    signatures,
                    assets_collection=v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
                    main_op=v1.tables_initializer(),
                    clear_devices=True,
                    saver=_CopyingSaver(variables, checkpoint.prefix, config),
                )
                storage.write_json(
                    os.path.join(draft, "assets.extra", "schema.json"), schema.to_json()
                )
                builder.save()
        return version

    try:
        return bundle.on_files(os.path.dirname(root), write)
    except (OSError, tf.errors.OpError) as error:
        raise ConfigError(
            f"Cannot export {checkpoint.prefix}: {getattr(error, 'message', error)}. Check that "
            f"{root} is writable and has room for the weights, then run `export` again."
        ) from error


def check_signatures(model: ModelLike, schema: Schema, seed: int) -> None:
    """Finds a wrong name in `model.signatures` before training, and not after it."""
    if not getattr(model, "signatures", None):
        return

    def supply(request: Request) -> tf.Variable | KeyedTable:
        if request.keying:
            return KeyedTable.stand_in(v1.placeholder(request.dtype, request.shape))
        return scratch_variable(request.shape, request.dtype, "unused")

    with tf.Graph().as_default():
        context = Context(
            training=False, step=tf.constant(0, tf.int64), schema=schema, run_seed=seed
        )
        build_signatures(model, context, supply)


class _CopyingSaver(v1.train.Saver):  # type: ignore[name-defined]
    """Restores as any Saver does, but saves from a checkpoint, so no variable is ever loaded."""

    def __init__(
        self, variables: Mapping[str, tf.Variable], checkpoint: str, config: ConfigProto
    ) -> None:
        super().__init__(dict(variables), allow_empty=True)
        self._names = list(variables)
        self._reader = bundle.Reader(checkpoint, config)
        self._config = config

    def save(self, session: None, prefix: str, **unused: object) -> None:
        reader = self._reader
        tables = [name for name in self._names if keyed.is_keyed(name, reader.tensors)]
        copied = [name for name in self._names if name not in {t + keyed.INDEX for t in tables}]
        parts = [part for name in copied for part in reader.tensors[name].slices()]
        indexes = (entry for name in tables for entry in index_entries(reader, name))
        with bundle.draft(os.path.dirname(prefix)) as draft:
            values = ((part, reader.read(part)) for part in parts)
            draft.write(itertools.chain(values, indexes), self._config)
            draft.merge(os.path.basename(prefix), self._config)


@contextlib.contextmanager
def _new_version(root: str) -> Iterator[tuple[str, str]]:
    """The folder to write in, and the folder that the export has once the block has ended."""
    names = storage.listdir(root)
    # The clock keeps numbers rising for a server even after the run has been started over.
    number = max([int(time.time()), *(int(name) + 1 for name in names if name.isdecimal())])
    version = os.path.join(root, str(number))
    # An object store cannot rename a folder. There, saved_model.pb, written last, marks the end.
    draft = version
    if storage.is_local(root):
        _remove_abandoned_drafts(root, names)
        draft = os.path.join(root, _DRAFT_PREFIX + uuid.uuid4().hex[:8])
    try:
        storage.makedirs(root)
        yield draft, version
        if draft != version:
            for folder, _, files in os.walk(draft):
                for name in [*files, "."]:
                    storage.sync(os.path.join(folder, name))
            storage.rename(draft, version)
    except BaseException:
        storage.remove(draft)
        raise


def _remove_abandoned_drafts(root: str, names: Sequence[str]) -> None:
    for path in (os.path.join(root, name) for name in names if name.startswith(_DRAFT_PREFIX)):
        if storage.age(path) > _ABANDONED_SECS:
            storage.remove(path)
