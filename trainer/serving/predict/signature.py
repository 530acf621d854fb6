"""One signature of a loaded export, which takes rows by their features' own names."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import tensorflow as tf

from trainer.base import checks
from trainer.base.graphs import ConfigProto, Session, on_host
from trainer.cluster import gpus
from trainer.devices import Devices
from trainer.errors import ConfigError
from trainer.features.encoding import stored_spellings
from trainer.schema import output_name
from trainer.serving import warmup
from trainer.serving.dry_run import has_fixed_length
from trainer.serving.loaded import LoadedExport, check_shape, refusal, shape_of
from trainer.serving.signatures import EXAMPLES_SIGNATURE, RAW_SIGNATURE
from trainer.sources.chunks import Chunk, Ragged, concatenate_padded, converted
from trainer.sources.records import examples

v1 = tf.compat.v1
# Bounds the model's activations, whatever the size of a read.
_BATCH_ROWS = 2048
_BATCH_LIST_VALUES = 1 << 18


class Request(NamedTuple):
    """Some rows. `keys` has the columns to copy, and `progress` the share of the file read.

    Only those that are `kept` are this shard's.
    """

    inputs: Chunk
    keys: Mapping[str, Sequence[object] | pa.Array]
    progress: float = 0.0
    kept: slice = slice(None)


def claim_devices(devices: Devices) -> ConfigProto:
    """The config with which to load an export."""
    config = devices.config_for("worker", 1)
    gpus.claim(config, required=devices.requires_gpu("worker"))
    return config


class Signature:
    """Runs one signature of an export on rows, in batches.

    `schema` has only the features that it takes. `setting` is where its name came from.
    """

    def __init__(self, model: LoadedExport, name: str | None, setting: str = "--signature") -> None:
        self.model = model
        names = sorted(
            each
            for each, definition in model.signatures.items()
            if definition.method_name == tf.saved_model.PREDICT_METHOD_NAME
        )
        names.remove(EXAMPLES_SIGNATURE)
        self._name = checks.choice(setting, name or RAW_SIGNATURE, names)
        self._definition = definition = model.signatures[self._name]
        if not definition.inputs:
            raise ConfigError(
                f"The signature {name} takes no features, so it has no row for each input "
                "row. Call it from Python, with tf.saved_model.load."
            )
        self.outputs = sorted(n for n, o in definition.outputs.items() if not has_fixed_length(o))
        # By the features' own names, which the export may have had to change.
        self._inputs = {model.features.get(each, each): each for each in definition.inputs}
        self.schema = model.schema.taking(self._inputs)
        columns = self.schema.input_columns.values()
        self._spellings = {c.name: found for c in columns if (found := stored_spellings(c))}

    @property
    def verdicts(self) -> list[str]:
        """The outputs, without the logits of a classifier."""
        outputs = list(self.outputs)
        for name, label in self.schema.all_labels.items():
            verdict = {output_name(name, "class"), output_name(name, "probabilities")}
            if verdict <= {*outputs} and "float" not in label.feature.dtype:
                outputs = [each for each in outputs if each != output_name(name, "logits")]
        return outputs

    def parse(self, records: Sequence[bytes]) -> dict[str, np.ndarray]:
        """The inputs that are in these Examples."""
        session, serialized, parsed = self._parser
        try:
            return dict(session.run(parsed, {serialized: np.array(records, object)}))
        except tf.errors.InvalidArgumentError as error:
            raise refusal(error) from None

    def predict(self, inputs: Chunk, outputs: Collection[str] = ()) -> dict[str, np.ndarray]:
        """Those of the `outputs`, or of all, that have an entry for every row."""
        raw = self.schema.raw_features()
        inputs = {n: converted(inputs[n], raw[n], f"The input {n!r}") for n in self._inputs}
        for name, spellings in self._spellings.items():
            inputs[name] = _respelled(inputs[name], spellings)
        parts = []
        for batch in _batches(inputs):
            feed = {self._inputs[name]: values for name, values in batch.items()}
            for name, values in feed.items():
                check_shape(name, values.shape, shape_of(self._definition.inputs[name]))
            found = self.model.run(self._name, feed, [*outputs] or self.outputs)
            rows = len(next(iter(batch.values())))
            parts.append({n: v for n, v in found.items() if v.shape[:1] == (rows,)})
        return concatenate_padded(parts)

    def no_outputs(self) -> dict[str, np.ndarray]:
        """The outputs for no rows."""
        row = {name: value[None] for name, value in warmup.blank_row(self.schema).items()}
        return {name: values[:0] for name, values in self.predict(row).items()}

    @functools.cached_property
    def _parser(self) -> tuple[Session, tf.Tensor, dict[str, tf.Tensor]]:
        graph = self.model.session.graph
        with graph.as_default(), on_host():
            serialized = v1.placeholder(tf.string, [None])
            return self.model.session, serialized, examples.parse_padded(serialized, self.schema)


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
