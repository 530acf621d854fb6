"""Writes a checkpoint's model as a SavedModel, in the layout that TensorFlow Serving watches."""

import contextlib
import math
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from trainer import serving, storage
from trainer.errors import ConfigError
from trainer.model import Model
from trainer.schema import Schema

v1 = tf.compat.v1

SLICE_BYTES = 64 << 20
_DRAFT_PREFIX = ".draft-"
_ABANDONED_SECS = 3600


def export_model(
    *, model: Model, schema: Schema, checkpoint: str, train_dir: str, seed: int
) -> str:
    """Exports the weights at the prefix `checkpoint`, and returns the new export's folder."""
    try:
        reader = tf.train.load_checkpoint(checkpoint)
        step = int(reader.get_tensor("global_step"))
        with tf.Graph().as_default():
            signatures = serving.build_signatures(model, schema, step=step, seed=seed)
            variables = v1.global_variables()
            _check_variables(variables, reader, checkpoint)
            with _new_version(os.path.join(train_dir, "export")) as (draft, version):
                builder = v1.saved_model.Builder(draft)
                builder.add_meta_graph_and_variables(
                    None,
                    [tf.saved_model.SERVING],
                    signatures,
                    assets_collection=v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
                    main_op=v1.tables_initializer(),
                    clear_devices=True,
                    saver=_CopyingSaver(variables, checkpoint),
                )
                storage.write_json(
                    os.path.join(draft, "assets.extra", "schema.json"), schema.to_json()
                )
                builder.save()
    except (OSError, tf.errors.OpError) as error:
        raise ConfigError(
            f"Cannot export {checkpoint}: {getattr(error, 'message', error)}. Check that "
            f"{train_dir} is writable and has room for the weights, then run `export` again."
        ) from error
    return version


def _check_variables(variables: Sequence[tf.Variable], reader: Any, checkpoint: str) -> None:
    shapes = reader.get_variable_to_shape_map()
    dtypes = reader.get_variable_to_dtype_map()
    problems = []
    for variable in variables:
        name = variable.op.name
        wanted = f"{variable.dtype.name}{variable.shape.as_list()}"
        found = f"{dtypes[name].name}{shapes[name]}" if name in shapes else "nothing"
        if found != wanted:
            problems.append(f"{name} is {wanted}, where the checkpoint has {found}")
    if problems:
        raise ConfigError(
            f"The model does not match {checkpoint}: {'; '.join(problems)}. Export with the "
            "model that the run trained, and create the same variables in training and inference."
        )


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
        with contextlib.suppress(FileNotFoundError):
            if time.time() - os.path.getmtime(path) > _ABANDONED_SECS:
                storage.remove(path)


class _CopyingSaver(v1.train.Saver):  # type: ignore[name-defined]
    """Restores as any Saver does, but saves from a checkpoint, so no variable is ever loaded."""

    def __init__(self, variables: Sequence[tf.Variable], checkpoint: str) -> None:
        super().__init__(variables, allow_empty=True)
        self._variables = variables
        self._checkpoint = checkpoint

    def save(self, session: None, prefix: str, **unused: Any) -> None:
        config = v1.ConfigProto(
            device_count={"GPU": 0},
            use_per_session_threads=True,
            inter_op_parallelism_threads=1,
            intra_op_parallelism_threads=1,
        )
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        parts = list(_parts(self._variables))
        prefixes = [f"{prefix}_parts/{index}" for index in range(len(parts))]
        if not parts:
            return
        storage.makedirs(f"{prefix}_parts")
        with tf.Graph().as_default(), v1.Session(config=config) as copier:
            copies = [self._copy(*pair) for pair in zip(parts, prefixes, strict=True)]
            merge = tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=prefixes, destination_prefix=prefix
            )
            for operation in [*copies, merge]:
                copier.run(operation)

    def _copy(self, part: list[tuple[tf.Variable, str]], prefix: str) -> tf.Operation:
        pieces = {
            "tensor_names": [variable.op.name for variable, _ in part],
            "shape_and_slices": [extent for _, extent in part],
        }
        dtypes = [variable.dtype for variable, _ in part]
        values = tf.raw_ops.RestoreV2(prefix=self._checkpoint, dtypes=dtypes, **pieces)
        return tf.raw_ops.SaveV2(prefix=prefix, tensors=values, **pieces)


def _parts(variables: Sequence[tf.Variable]) -> Iterator[list[tuple[tf.Variable, str]]]:
    """Groups of at most SLICE_BYTES: small variables whole, and large ones by ranges of rows."""
    group: list[tuple[tf.Variable, str]] = []
    filled = 0
    for variable in variables:
        shape = variable.shape.as_list()
        size = math.prod(shape) * variable.dtype.size
        if size > SLICE_BYTES:
            rows = max(1, SLICE_BYTES // (size // shape[0]))
            whole, rest = " ".join(map(str, shape)), ":-" * (len(shape) - 1)
            for start in range(0, shape[0], rows):
                yield [(variable, f"{whole} {start},{min(rows, shape[0] - start)}{rest}")]
            continue
        if filled + size > SLICE_BYTES:
            yield group
            group, filled = [], 0
        group.append((variable, ""))
        filled += size
    if group:
        yield group
