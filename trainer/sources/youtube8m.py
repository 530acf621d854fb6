"""YouTube-8M's video-level and frame-level records."""

from collections.abc import Iterator, Sequence

import numpy as np

from trainer.base import checks
from trainer.errors import DataError
from trainer.schema import LENGTH_SUFFIX, Feature, Label, Schema
from trainer.sources.base import Rows
from trainer.sources.files import File, Paths
from trainer.sources.records import inspection
from trainer.sources.tensor_files import LabelValues
from trainer.sources.tfrecord import TFRecordSource

_CLASSES = 3862
_LABEL = "labels"
_LABEL_IDS = Feature(dtype="int32", shape=(None,))
_VIDEO = {
    "mean_rgb": Feature(dtype="float32", shape=(1024,)),
    "mean_audio": Feature(dtype="float32", shape=(128,)),
}
_FRAMES = {
    "rgb": Feature(dtype="uint8", shape=(None, 1024)),
    "audio": Feature(dtype="uint8", shape=(None, 128)),
}


class YouTube8MSource(TFRecordSource):
    """Reads either level, whichever the files hold. The label is a 0/1 vector of `classes`."""

    def __init__(
        self,
        files: Paths,
        *,
        classes: int = _CLASSES,
        max_corrupt_records: int = 0,
        parts: str | None = None,
        exclude: Sequence[str] = (),
    ) -> None:
        super().__init__(
            files,
            label=_LABEL,
            max_corrupt_records=max_corrupt_records,
            parts=parts,
            exclude=exclude,
        )
        self._classes = checks.whole("YouTube8MSource.classes", classes)

    def read(self, indices: np.ndarray) -> Rows:
        features = self.decoded().read(indices)
        ids, counts = features.pop(_LABEL), features.pop(_LABEL + LENGTH_SUFFIX)
        rows, places = np.nonzero(np.arange(ids.shape[1]) < counts[:, None])
        labels = np.zeros((len(ids), self._classes), np.uint8)
        labels[rows, ids[rows, places]] = 1
        return features, labels

    @property
    def names_its_features(self) -> bool:
        return True

    def conflicts_with(self, schema: Schema, *, is_training: bool) -> Iterator[str]:
        began = schema.label.shape[0] if schema.label and schema.label.shape else self._classes
        if began != self._classes and (is_training or self._classes != _CLASSES):
            yield f"YouTube8MSource.classes is {self._classes}, but the run began with {began}"

    def _infer(self, files: list[File], *, targets_only: bool = False) -> dict[str, Feature]:
        first = inspection.entries(self._first_block(files), 0)
        frames = any(entry.steps is not None for entry in first.values())
        return {**(_FRAMES if frames else _VIDEO), _LABEL: _LABEL_IDS}

    def _label(self, name: str, stored: Feature, seen: LabelValues) -> Label:
        return Label(feature=Feature(dtype="uint8", shape=(self._classes,)))

    def _stored_label(self, found: Feature, label: Label) -> Feature:
        return _LABEL_IDS

    def _check_label(self, name: str, label: Label, seen: LabelValues) -> None:
        if label.feature.shape:
            self._classes = label.feature.shape[0] or self._classes
        low, high = seen["range"] or (0, 0)
        if low < 0 or high >= self._classes:
            raise DataError(
                f"{', '.join(self.patterns)} has labels from {low} to {high}, and the run has "
                f"{self._classes} classes. Start a run with YouTube8MSource.classes set to the "
                "size of that release's vocabulary."
            )
