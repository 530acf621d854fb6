"""Writes a checkpoint's model as a SavedModel, in the layout that TensorFlow Serving watches."""

import contextlib
import dataclasses
import itertools
import logging
import os
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from trainer import storage
from trainer.base import mixing
from trainer.base.graphs import ConfigProto, scratch_variable, without_gpus
from trainer.checkpoints import bundle, contents
from trainer.checkpoints.bundle import TensorInfo
from trainer.checkpoints.checkpoint import Chain
from trainer.checkpoints.reading import ChainReader
from trainer.errors import ConfigError
from trainer.model import ModelLike
from trainer.run.exports import ExportNote
from trainer.schema import Schema
from trainer.serving import input_names, versions, warmup
from trainer.serving.dry_run import DryRun
from trainer.serving.export_graph import ExportGraph
from trainer.serving.signatures import Signatures, build_signatures
from trainer.storage import links, staging
from trainer.tracing.keyed_tables import KeyedTable
from trainer.tracing.specs import Request

v1 = tf.compat.v1
_log = logging.getLogger(__name__)


def export_model(
    *,
    model: ModelLike,
    schema: Schema,
    seed: int,
    chain: Chain,
    config: ConfigProto,
    root: str,
    note: ExportNote | None = None,
    layout_hash: int | None = None,
) -> str:
    """Exports a checkpoint that fits the model into a new folder in `root`, which it returns.

    With the job's `layout_hash`, updates may follow it.
    """
    reader = ChainReader(chain)

    def write() -> str:
        graph = ExportGraph(model, schema, seed, chain.base.tensors)
        built, digest = graph.signatures, layout_hash and graph.digest(layout_hash)
        with graph.graph.as_default():
            saver = _CopyingSaver(graph, reader, for_updates=bool(digest))
            with v1.Session(config=without_gpus(config)) as session:
                reads = {read: saver.tensors[name].shape for name, read in graph.reads}
                trial = DryRun(session, reads, graph.writable.values(), built.blank_row)
                signatures = _batchable(built, trial) | built.named
                requests = {name: trial.warmup_request(each) for name, each in signatures.items()}
            for each in graph.variables.values():
                v1.add_to_collection(v1.GraphKeys.GLOBAL_VARIABLES, each)
                if each.trainable:
                    v1.add_to_collection(v1.GraphKeys.TRAINABLE_VARIABLES, each)
            with versions.new_version(root) as (draft, version), _for_tensorflow(draft) as plain:
                saver.folder = os.path.join(draft, "variables")
                builder = v1.saved_model.Builder(plain)
                schema_path = os.path.join(draft, versions.SCHEMA_FILE)
                storage.write_json(schema_path, schema.to_json())
                if note:
                    dataclasses.replace(note, graph=digest or None).write(draft)
                input_names.write(draft, built.renamed_inputs)
                warmup.write(plain, {name: each for name, each in requests.items() if each})
                builder.add_meta_graph_and_variables(
                    None,
                    [tf.saved_model.SERVING],
                    signatures,
                    assets_collection=v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
                    main_op=v1.tables_initializer(),
                    clear_devices=True,
                    saver=saver,
                )
                builder.save()
        for name, new in built.renamed_inputs.items():
            _log.info(
                "The export takes %r as %r, since TensorFlow cannot use that name.", name, new
            )
        return version

    try:
        return bundle.on_files(os.path.dirname(root), write)
    except (OSError, tf.errors.OpError) as error:
        raise ConfigError(
            f"Cannot export {reader.prefix}: {getattr(error, 'message', error)}. Check that "
            f"{root} is writable and has room for the weights, then run `export` again."
        ) from error


@contextlib.contextmanager
def _for_tensorflow(draft: str) -> Iterator[str]:
    """Gives a path by which TensorFlow can write a draft's graph and assets."""
    root, name = os.path.split(draft)
    if storage.is_on_s3(draft):
        with staging.folder() as local:
            yield local
            staging.upload_tree(local, draft)
    else:
        yield os.path.join(links.plain(root), name)


def _batchable(built: Signatures, trial: DryRun) -> dict[str, SignatureDef]:
    """The signatures that the model did not name, with only what has an entry for each row.

    A model server cuts every output into rows, and fails a request that has any other.
    """
    left_out = set[str]().union(*map(trial.unbatched, built.general.values()))
    for signature, name in itertools.product(built.general.values(), left_out):
        del signature.outputs[name]
    unreachable = left_out.difference(*(each.outputs for each in built.named.values()))
    if unreachable:
        _log.info(
            "The export leaves out the outputs that have no entry for each row: %s. To serve one, "
            "list it in the model's `signatures`.",
            ", ".join(sorted(unreachable)),
        )
    usable = {name: each for name, each in built.for_labels.items() if not trial.unbatched(each)}
    return built.general | usable


def check_signatures(model: ModelLike, schema: Schema, seed: int) -> None:
    """Finds a wrong name in `model.signatures` before training, and not after it."""
    if not getattr(model, "signatures", None):
        return

    def supply(request: Request) -> tf.Variable | KeyedTable:
        if request.keying:
            return KeyedTable.stand_in(v1.placeholder(request.dtype, request.shape))
        return scratch_variable(request.shape, request.dtype, "unused")

    with tf.Graph().as_default():
        build_signatures(model, schema, seed, tf.constant(0, tf.int64), supply)


class _CopyingSaver(v1.train.Saver):  # type: ignore[name-defined]
    """Restores as any Saver does, but saves from a checkpoint, so no variable is ever loaded."""

    folder: str  # to save in

    def __init__(self, graph: ExportGraph, reader: ChainReader, *, for_updates: bool) -> None:
        super().__init__(dict(graph.variables))
        self._keyed = graph.keyed
        self._reader = reader
        self._for_updates = for_updates
        made = [TensorInfo(contents.STEP, (), tf.int64)]
        for table in graph.keyed:
            made.append(
                TensorInfo(table + contents.INDEX, reader.tensors[table].shape[:1], tf.int64)
            )
            made.append(TensorInfo(table + contents.INDEX_ROWS, (0,), tf.int32))
        own = {each.name: each for each in made}
        self.tensors = reader.tensors | own
        self._copied = [name for name in graph.variables if name not in own]

    def save(self, session: None, prefix: str, **unused: object) -> None:
        reader = self._reader
        with bundle.draft(self.folder) as draft:
            draft.add([bundle.integers(contents.STEP, reader.chain.step)])
            for name in self._copied:
                draft.add((rows, reader.read(rows)) for rows in reader.tensors[name].slices())
            for table in self._keyed:
                draft.add(self._key_entries(table))
            draft.merge(os.path.basename(prefix))

    def _key_entries(self, name: str) -> Iterator[bundle.Entry]:
        """Gives a table's index, and what a warm start or an update needs to know of its keys."""
        reader = self._reader
        for rows in reader.tensors[name + contents.KEYS].slices():
            keys = reader.read(rows)
            yield from ((rows, keys), (rows.named(name + contents.INDEX), mixing.mix(keys)))
            if self._for_updates and self._keyed[name]:
                yield rows.named(name + contents.LAST_STEPS), reader.last_steps(name, rows.rows)
        yield self.tensors[name + contents.INDEX_ROWS].whole(), np.empty(0, np.int32)
        yield reader.tensors[contents.ADDED + name].whole(), reader.get(contents.ADDED + name)
