"""Writes a checkpoint's model as a SavedModel, in the layout that TensorFlow Serving watches."""

import itertools
import logging
import os
from collections.abc import Iterator, Mapping

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from trainer import storage
from trainer.base import mixing
from trainer.base.graphs import ConfigProto, scratch_variable, without_gpus
from trainer.checkpoints import bundle, contents
from trainer.checkpoints.checkpoint import Chain
from trainer.checkpoints.reading import ChainReader
from trainer.errors import ConfigError
from trainer.model import ModelLike
from trainer.run.exports import ExportNote
from trainer.schema import Schema
from trainer.serving import input_names, versions, warmup
from trainer.serving.dry_run import DryRun
from trainer.serving.signatures import Signatures, build_signatures
from trainer.storage import links
from trainer.tracing.building import unknown_variable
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
) -> str:
    """Exports a checkpoint that fits the model into a new folder in `root`, which it returns."""
    reader = ChainReader(chain)
    variables: dict[str, tf.Variable] = {}
    # What the model was given: a variable's value, or the variable itself.
    reads: list[tf.Tensor] = []
    writable: dict[str, tf.Variable] = {}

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

    def read(source: tf.Variable) -> tf.Tensor:
        # Outside any cond or loop, where the dry run could not feed it.
        with tf.init_scope():
            reads.append(tf.convert_to_tensor(source))
        return reads[-1]

    def supply(request: Request) -> tf.Tensor | tf.Variable | KeyedTable:
        name = request.name
        if name not in reader.tensors:
            raise unknown_variable(name)
        value = variable(name, reader.tensors[name], request.trainable)
        if request.keying:
            index = variable(name + contents.INDEX, reader.tensors[name + contents.KEYS], False)
            return _keyed_table(read(index), read(value))
        return read(value) if request.trainable else writable.setdefault(name, value)

    def write() -> str:
        for made in (variables, reads, writable):
            made.clear()
        with tf.Graph().as_default():
            built = build_signatures(model, schema, seed, chain.step, supply)
            with v1.Session(config=without_gpus(config)) as session:
                trial = DryRun(session, reads, writable.values(), built.blank_row)
                signatures = _batchable(built, trial) | built.named
                requests = {name: trial.warmup_request(each) for name, each in signatures.items()}
            for each in variables.values():
                v1.add_to_collection(v1.GraphKeys.GLOBAL_VARIABLES, each)
                if each.trainable:
                    v1.add_to_collection(v1.GraphKeys.TRAINABLE_VARIABLES, each)
            with versions.new_version(root) as (draft, version):
                plain = os.path.join(links.plain(root), os.path.basename(draft))
                builder = v1.saved_model.Builder(plain)
                schema_path = os.path.join(draft, versions.SCHEMA_FILE)
                storage.write_json(schema_path, schema.to_json())
                if note:
                    note.write(draft)
                input_names.write(draft, built.renamed_inputs)
                warmup.write(plain, {name: each for name, each in requests.items() if each})
                builder.add_meta_graph_and_variables(
                    None,
                    [tf.saved_model.SERVING],
                    signatures,
                    assets_collection=v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
                    main_op=v1.tables_initializer(),
                    clear_devices=True,
                    saver=_CopyingSaver(variables, reader),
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


def _keyed_table(index: tf.Tensor, vectors: tf.Tensor) -> KeyedTable:
    """A table as sorted keys beside their vectors, so that there is nothing to initialise."""
    count, width = vectors.shape

    def look_up(keys: tf.Tensor, training: bool) -> tf.Tensor:
        mixed = mixing.mix(tf.reshape(keys, [-1]))
        if count:
            places = tf.minimum(tf.searchsorted(index, mixed, out_type=tf.int64), count - 1)
            is_known = tf.equal(tf.gather(index, places), mixed)
            rows = tf.where(is_known[:, None], tf.gather(vectors, places), 0.0)
        else:
            rows = tf.zeros([tf.size(mixed), width])
        shaped = tf.reshape(rows, tf.concat([tf.shape(keys), [width]], 0))
        return tf.ensure_shape(shaped, keys.shape.concatenate([width]))

    return KeyedTable(look_up, lambda: (mixing.unmix(index), vectors))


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
        build_signatures(model, schema, seed, 0, supply)


class _CopyingSaver(v1.train.Saver):  # type: ignore[name-defined]
    """Restores as any Saver does, but saves from a checkpoint, so no variable is ever loaded."""

    def __init__(self, variables: Mapping[str, tf.Variable], reader: bundle.Reader) -> None:
        super().__init__(dict(variables), allow_empty=True)
        self._names = list(variables)
        self._reader = reader

    def save(self, session: None, prefix: str, **unused: object) -> None:
        reader = self._reader
        tables = [name for name in self._names if contents.is_keyed(name, reader.tensors)]
        indexes = {table + contents.INDEX for table in tables}
        with bundle.draft(os.path.dirname(prefix)) as draft:
            for name in self._names:
                if name not in indexes:
                    draft.add((rows, reader.read(rows)) for rows in reader.tensors[name].slices())
            for table in tables:
                draft.add(_index_entries(reader, table))
            draft.merge(os.path.basename(prefix))


def _index_entries(reader: bundle.Reader, name: str) -> Iterator[bundle.Entry]:
    """Gives a table's index, and what a warm start needs to know the table again."""
    for rows in reader.tensors[name + contents.KEYS].slices():
        keys = reader.read(rows)
        yield from ((rows, keys), (rows.named(name + contents.INDEX), mixing.mix(keys)))
    yield reader.tensors[contents.ADDED + name].whole(), reader.get(contents.ADDED + name)
