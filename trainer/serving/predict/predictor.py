"""Predicts with an export, which needs neither the model's code nor its config."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from trainer import storage
from trainer.base import checks
from trainer.base.graphs import on_host
from trainer.cluster import gpus
from trainer.devices import Devices
from trainer.errors import ConfigError, DataError
from trainer.features.encoding import stored_spellings
from trainer.run.directory import RunDir
from trainer.schema import Schema, output_name
from trainer.serving import input_names, versions
from trainer.serving.dry_run import has_fixed_length
from trainer.serving.signatures import EXAMPLES_SIGNATURE, RAW_SIGNATURE
from trainer.sources.chunks import Chunk, Ragged, converted
from trainer.sources.records import examples
from trainer.storage import links

v1 = tf.compat.v1
# Bounds the model's activations, whatever the size of a read.
_BATCH_ROWS = 2048
_BATCH_LIST_VALUES = 1 << 18


class Request(NamedTuple):
    """Some rows. `keys` has the columns to copy, and `progress` the share of the file read."""

    inputs: Chunk
    keys: Mapping[str, Sequence[object]]
    progress: float = 0.0


class Predictor:
    """A signature of a run's newest export. `schema` has only the features that it takes."""

    def __init__(self, run_dir: RunDir, devices: Devices, signature: str | None) -> None:
        exports = run_dir.exports()
        if not exports:
            raise ConfigError(
                f"{run_dir.path} has no export. Let the job finish, or run `python -m trainer "
                "export` on its --train_dir."
            )
        folder = exports[-1]
        config = devices.config_for("worker", 1)
        gpus.claim(config, required=devices.requires_gpu("worker"))
        self._session = v1.Session(graph=tf.Graph(), config=config)
        try:
            saved = storage.read_json(os.path.join(folder, versions.SCHEMA_FILE))
            self.schema = Schema.from_json(saved)
            features = {new: name for name, new in input_names.read(folder).items()}
            with self._session.graph.as_default():
                graph = v1.saved_model.load(
                    self._session, [tf.saved_model.SERVING], links.plain(folder)
                )
        except (OSError, AttributeError, ValueError, tf.errors.OpError) as error:
            raise ConfigError(
                f"The export {folder} is damaged ({type(error).__name__}). Run `export` again."
            ) from None
        names = sorted(
            name
            for name, definition in graph.signature_def.items()
            if definition.method_name == tf.saved_model.PREDICT_METHOD_NAME
        )
        names.remove(EXAMPLES_SIGNATURE)
        self._signature = graph.signature_def[
            checks.choice("--signature", signature or RAW_SIGNATURE, names)
        ]
        if not self._signature.inputs:
            raise ConfigError(
                f"The signature {signature} takes no features, so it has no row for each input "
                "row. Call it from Python, with tf.saved_model.load."
            )
        # By the features' own names, which the export may have had to change.
        self._placeholders = {
            features.get(name, name): info.name for name, info in self._signature.inputs.items()
        }
        self.schema = self.schema.taking(self._placeholders)
        columns = self.schema.table.inputs if self.schema.table else ()
        self._spellings = {c.name: found for c in columns if (found := stored_spellings(c))}
        with self._session.graph.as_default(), on_host():
            self._serialized = v1.placeholder(tf.string, [None])
            self._parsed = examples.parse_padded(self._serialized, self.schema)

    def parse(self, records: Sequence[bytes]) -> dict[str, np.ndarray]:
        """The inputs that are in these Examples."""
        return self._run(self._parsed, {self._serialized: np.array(records, object)})

    def predict(self, inputs: Chunk) -> dict[str, np.ndarray]:
        """Each output that has an entry for every row. A classifier gives only its verdict."""
        fetches = {
            name: info.name
            for name, info in sorted(self._signature.outputs.items())
            if not has_fixed_length(info)
        }
        for name, label in self.schema.all_labels.items():
            verdict = {output_name(name, "class"), output_name(name, "probabilities")}
            if verdict <= fetches.keys() and "float" not in label.feature.dtype:
                fetches.pop(output_name(name, "logits"), None)
        raw = self.schema.raw_features()
        inputs = {
            n: converted(v, raw[n], f"The input {n!r}") if n in raw else v
            for n, v in inputs.items()
        }
        for name, spellings in self._spellings.items():
            inputs[name] = _respelled(inputs[name], spellings)
        parts = []
        for batch in _batches({name: inputs[name] for name in self._placeholders}):
            outputs = self._run(fetches, {self._placeholders[n]: v for n, v in batch.items()})
            rows = len(next(iter(batch.values())))
            parts.append({n: v for n, v in outputs.items() if np.shape(v)[:1] == (rows,)})
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _run(
        self, fetches: Mapping[str, object], feed: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        try:
            return dict(self._session.run(fetches, feed))
        except tf.errors.InvalidArgumentError as error:
            cause = error.message.rpartition("\nNode: ")[2].split("\n\t")[0].split("\n", 1)[-1]
            raise DataError(
                f"The model refuses the input: {cause.strip()} Give rows like those that it was "
                "trained on."
            ) from None


def _respelled(words: np.ndarray | Ragged, spellings: Mapping[str, str]) -> np.ndarray | Ragged:
    """An export of the first release knows only the spelling that it stored."""
    if isinstance(words, Ragged):
        return Ragged(np.asarray(_respelled(words.values, spellings)), words.lengths)
    return np.array([spellings.get(word, word) for word in words], object)


def _batches(inputs: Chunk) -> Iterator[dict[str, np.ndarray]]:
    """Lists are padded to a batch's longest, so a long one gets a small batch."""
    lengths = [v.lengths if isinstance(v, Ragged) else np.ones(len(v)) for v in inputs.values()]
    start, rows = 0, len(lengths[0])
    while start < rows:
        widths = np.max([each[start : start + _BATCH_ROWS] for each in lengths], 0)
        padded = np.maximum.accumulate(widths) * np.arange(1, len(widths) + 1)
        stop = start + max(int((padded <= _BATCH_LIST_VALUES).sum()), 1)
        yield {
            name: v.part(start, stop).padded("") if isinstance(v, Ragged) else v[start:stop]
            for name, v in inputs.items()
        }
        start = stop
